//! A Cluster's client sends a call again when its connection breaks.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::rig::{Rig, expect};
use crate::valkey::{Valkey, own_address};

type Marker = Arc<Mutex<Option<&'static str>>>;

/// Passes on the next call that holds the marker, and then hangs up on the client.
async fn relay(listener: TcpListener, server: SocketAddr, marker: Marker) {
    while let Ok((mut near, _)) = listener.accept().await {
        let (mut far, marker) = (TcpStream::connect(server).await.unwrap(), Arc::clone(&marker));
        tokio::spawn(async move {
            let (mut asked, mut answered) = ([0; 16 << 10], [0; 16 << 10]);
            loop {
                tokio::select! {
                    Ok(length @ 1..) = near.read(&mut asked) => {
                        far.write_all(&asked[..length]).await.unwrap();
                        let text = String::from_utf8_lossy(&asked[..length]);
                        if marker.lock().unwrap().take_if(|own| text.contains(*own)).is_some() {
                            return drop(far.read(&mut answered).await);
                        }
                    }
                    Ok(length @ 1..) = far.read(&mut answered) => {
                        drop(near.write_all(&answered[..length]).await);
                    }
                    else => return,
                }
            }
        });
    }
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_change_that_is_sent_twice_is_reported_as_made() {
    let (nodes, marker) = (Valkey::join(vec![Valkey::node()]).await, Marker::default());
    let address = own_address();
    nodes[0].order(&format!("CONFIG SET cluster-announce-port {}", address.port()));
    let listener = TcpListener::bind(address).await.unwrap();
    tokio::spawn(relay(listener, nodes[0].address, Arc::clone(&marker)));
    let mut rig = Rig::on(nodes).await;
    rig.world.set("/store", json!({"url": format!("redis://{address}"), "cluster": true}));
    let replica = rig.replica("a").await;
    // Loads the script, or the call that is cut off would have done nothing.
    assert_eq!(replica.edit(&[]).await, Ok(true));

    *marker.lock().unwrap() = Some("twice-revoked");
    assert_eq!(replica.write("bot", 1, json!("twice-revoked")).await, Ok(true));
    assert_eq!(marker.lock().unwrap().replace("twice-granted"), None);
    let grant = [expect("grant", None), replica.put("grant", "twice-granted", &[])];
    assert_eq!(replica.edit(&grant).await, Ok(true));
    assert_eq!(*marker.lock().unwrap(), None);
    assert_eq!(replica.edit(&grant).await, Ok(false));
}
