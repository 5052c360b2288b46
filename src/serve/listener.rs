//! Accepts connections over TCP or a Unix socket.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, net, os::unix::net as unix};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::config::Address;

/// Bound, but tied to no runtime until it is served.
pub struct Listener {
    socket: Socket,
    address: Address,
}

enum Socket {
    Tcp(net::TcpListener),
    Unix(unix::UnixListener),
}

pub trait Connection: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Connection for T {}

impl Listener {
    pub fn bind(address: &Address) -> Result<Self, String> {
        raise_file_limit();
        let bound = match address {
            Address::Tcp(address) => net::TcpListener::bind(address).and_then(|socket| {
                socket.set_nonblocking(true)?;
                Ok(Self {
                    address: Address::Tcp(socket.local_addr()?),
                    socket: Socket::Tcp(socket),
                })
            }),
            Address::Unix(path) => bind_unix(path)
                .map(|socket| Self { socket: Socket::Unix(socket), address: address.clone() }),
        };
        bound.map_err(|error| {
            format!("cannot listen on {address}: {error}; choose another address under `listen`")
        })
    }

    pub fn address(&self) -> Address {
        self.address.clone()
    }

    /// Hands each connection to `serve` until `stop` ends. An error, which is logged, means that
    /// the socket is no longer usable.
    pub async fn accept_until(
        self,
        stop: impl Future,
        mut serve: impl FnMut(Box<dyn Connection>),
    ) -> io::Result<()> {
        self.accept_peers_until(stop, |connection, _| serve(connection)).await
    }

    /// The same, with the address of each peer that has one.
    pub async fn accept_peers_until(
        self,
        stop: impl Future,
        mut serve: impl FnMut(Box<dyn Connection>, Option<IpAddr>),
    ) -> io::Result<()> {
        let _socket_file =
            if let Address::Unix(path) = self.address { Some(SocketFile(path)) } else { None };
        let accepting = async {
            match self.socket {
                Socket::Tcp(socket) => {
                    let socket =
                        tokio::net::TcpSocket::from_std_stream(OwnedFd::from(socket).into());
                    // Connections inherit this, so an idle stream to a vanished peer ends.
                    socket.set_keepalive(true)?;
                    // Sandboxes such as gVisor may lack the option.
                    SockRef::from(&socket).set_tcp_notsent_lowat(MAX_UNSENT_BYTES).unwrap_or(());
                    let socket = socket.listen(BACKLOG)?;
                    loop {
                        let Some((stream, peer)) =
                            handle_accept_result(socket.accept().await).await?
                        else {
                            continue;
                        };
                        stream.set_nodelay(true).unwrap_or(());
                        serve(Box::new(stream), Some(peer.ip().to_canonical()));
                    }
                }
                Socket::Unix(socket) => {
                    let socket = tokio::net::UnixListener::from_std(socket)?;
                    loop {
                        let Some((stream, _)) = handle_accept_result(socket.accept().await).await?
                        else {
                            continue;
                        };
                        serve(Box::new(stream), None);
                    }
                }
            }
        };
        tokio::select! {
            Err::<!, io::Error>(error) = accepting => {
                tracing::error!(cause = %error, "cannot accept connections");
                Err(error)
            }
            _ = stop => Ok(()),
        }
    }
}

/// The usual soft limit of 1024 is far below `proxy.max_connections`.
fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(cause = %error, "cannot raise the limit on open files");
    }
}

/// Returns an error if the socket no longer listens, and `None` after a transient error. Running
/// out of file descriptors is transient, and must not become a busy loop.
async fn handle_accept_result<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    let error = match result {
        Ok(accepted) => return Ok(Some(accepted)),
        Err(error) => error,
    };
    if matches!(Errno::from_io_error(&error), Some(Errno::INVAL | Errno::BADF | Errno::NOTSOCK)) {
        return Err(error);
    }
    tracing::warn!(cause = %error, "cannot accept a connection");
    tokio::time::sleep(Duration::from_millis(100)).await;
    Ok(None)
}

fn bind_unix(path: &Path) -> io::Result<unix::UnixListener> {
    // A socket that nobody answers on was left by a process that was killed.
    if fs::metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && unix::UnixStream::connect(path).is_err()
    {
        fs::remove_file(path)?;
    }
    let socket = unix::UnixListener::bind(path)?;
    // Envoy usually runs as another user. The folder's permissions decide who can connect.
    fs::set_permissions(path, fs::Permissions::from_mode(0o666))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.0));
    }
}

/// The kernel otherwise buffers megabytes for a peer that does not read, and charges the cgroup.
const MAX_UNSENT_BYTES: u32 = 128 << 10;
/// The standard library's 128 overflows when many clients reconnect at once.
const BACKLOG: u32 = 4096;
