//! Where the shared store is, and how to connect to it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::{ClusterClient, ClusterClientBuilder};
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, FromRedisValue,
    IntoConnectionInfo, RedisConnectionInfo, RedisError, RedisResult, TlsCertificates,
};

use crate::base::files::{one_secret, read_text};

/// Its files are read for each connection, so they can be rotated. It prints without credentials.
#[derive(Clone, PartialEq)]
pub struct Server {
    pub host: String,
    pub port: u16,
    pub tls: bool,
    pub cluster: bool,
    pub database: u16,
    pub user: Option<String>,
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// The files of a client certificate and of its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub prefix: String,
    pub timeout: Duration,
}

enum AnyClient {
    Single(Box<Client>),
    Cluster(Box<ClusterClient>),
}

/// Calls on it are pipelined.
#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Server {
    /// Whether a connection could be tried. It uses no network.
    pub fn check(&self) -> Result<(), String> {
        self.client(self.password()?.as_deref()).map(drop)
    }

    /// The deadline for connecting and for background work, which no check waits for.
    pub(super) fn patience(&self) -> Duration {
        self.timeout.max(Duration::from_secs(1))
    }

    pub(super) async fn connect(&self) -> Result<Connection, String> {
        let password = self.password()?;
        let client = self.client(password.as_deref())?;
        let connecting = async {
            let mut connection = match client {
                AnyClient::Single(client) => {
                    let config = AsyncConnectionConfig::new()
                        .set_connection_timeout(None)
                        .set_response_timeout(None);
                    let connection = client.get_multiplexed_async_connection_with_config(&config);
                    connection.await.map(Connection::Single)
                }
                AnyClient::Cluster(client) => {
                    client.get_async_connection().await.map(Connection::Cluster)
                }
            }?;
            // A longer command without the password would get a protocol error, not the cause.
            connection.query::<()>(&redis::cmd("PING")).await.map(|()| connection)
        };
        // A Cluster's client waits that long for each dead node, and still succeeds.
        let limit = self.patience() * if self.cluster { 3 } else { 1 };
        let connection = tokio::time::timeout(limit, connecting).await;
        connection.map_err(|_| "no answer in time")?.map_err(|error| match &password {
            None if error.code() == Some("NOAUTH") => {
                "it needs a password; set `password_file`".into()
            }
            // A server that does not know a command repeats its arguments.
            Some(password) if error.to_string().contains(password) => error.category().to_owned(),
            _ => error.to_string(),
        })
    }

    fn password(&self) -> Result<Option<String>, String> {
        let Some(file) = &self.password_file else { return Ok(self.password.clone()) };
        one_secret(&read_text(file)?).map(Some)
    }

    fn client(&self, password: Option<&str>) -> Result<AnyClient, String> {
        let read = |path: &Path| read_text(path).map(String::into_bytes);
        let certificates = TlsCertificates {
            root_cert: self.ca_file.as_deref().map(read).transpose()?,
            client_tls: match &self.identity {
                Some((cert, key)) => {
                    Some(ClientTlsConfig { client_cert: read(cert)?, client_key: read(key)? })
                }
                None => None,
            },
        };
        let unusable = |error: RedisError| format!("the store's settings cannot be used: {error}");
        let (host, port) = (self.host.clone(), self.port);
        let address = match self.tls {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        };
        let login = RedisConnectionInfo::default().set_db(self.database.into());
        let login = self.user.iter().fold(login, RedisConnectionInfo::set_username);
        let login = password.iter().fold(login, RedisConnectionInfo::set_password);
        let tcp = TcpSettings::default().set_nodelay(true);
        let node = address.into_connection_info().map_err(unusable)?;
        let node = node.set_redis_settings(login).set_tcp_settings(tcp.clone());
        let certificates = self.tls.then_some(certificates);
        if !self.cluster {
            let client = match certificates {
                Some(certificates) => Client::build_with_tls(node, certificates),
                None => Client::open(node),
            };
            return Ok(AnyClient::Single(Box::new(client.map_err(unusable)?)));
        }
        // Enough retries to follow a slot that moved. The defaults wait for seconds.
        let builder = ClusterClient::builder([node])
            .tcp_settings(tcp)
            .connection_timeout(self.patience())
            .response_timeout(self.patience())
            .retries(3)
            .min_retry_wait(1)
            .max_retry_wait(10);
        let builder = certificates.into_iter().fold(builder, ClusterClientBuilder::certs);
        Ok(AnyClient::Cluster(Box::new(builder.build().map_err(unusable)?)))
    }
}

impl fmt::Display for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(formatter, "[{}]:{}", self.host, self.port),
            false => write!(formatter, "{}:{}", self.host, self.port),
        }
    }
}

impl Connection {
    pub async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(connection) => command.query_async(connection).await,
            Self::Cluster(connection) => command.query_async(connection).await,
        }
    }
}
