//! Accepts HTTP connections, and closes those that ask for nothing.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::gateway::MAX_SILENCE;

/// How long a first header that is on its way has to arrive, once the server drains.
const LAST_CALL: Duration = Duration::from_secs(1);

/// Serves until `shutdown` completes and the requests under way have been answered.
pub async fn serve_routes(router: Router, mut listener: TcpListener, shutdown: impl Future<Output = ()>) {
    let (draining, mut shutdown) = (watch::Sender::new(()), pin!(shutdown));
    loop {
        tokio::select! {
            (stream, _) = Listener::accept(&mut listener) => {
                tokio::spawn(converse(router.clone(), stream, MAX_SILENCE, draining.subscribe()));
            }
            () = &mut shutdown => break,
        }
    }
    drop(listener);
    draining.send_replace(());
    draining.closed().await;
}

/// Serves one connection, which has `patience` to send each request's header.
async fn converse(router: Router, stream: TcpStream, patience: Duration, mut draining: watch::Receiver<()>) {
    // Without this, the tail of a reply can wait 40 ms for a delayed acknowledgement.
    stream.set_nodelay(true).ok();
    let (router, has_asked) = (TowerToHyperService::new(router), AtomicBool::new(false));
    let service = service_fn(|request| {
        has_asked.store(true, Ordering::Relaxed);
        router.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(patience);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        _ = draining.changed() => connection.as_mut().graceful_shutdown(),
    }
    // hyper closes a connection that is between requests, but takes half of a first header for one under way.
    if timeout(LAST_CALL, &mut connection).await.is_err() && has_asked.load(Ordering::Relaxed) {
        connection.await.ok();
    }
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn half_a_header_times_out_and_a_slow_reply_does_not() {
        const PATIENCE: Duration = Duration::from_millis(50);
        let router = Router::new().route("/", get(|| tokio::time::sleep(3 * PATIENCE)));
        let (listener, draining) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::Sender::new(()));
        for (sent, status) in [("GET / HTTP/1.1\r\nHo", None), ("GET / HTTP/1.1\r\n\r\n", Some("200"))] {
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            client.write_all(sent.as_bytes()).await.unwrap();
            let (stream, _) = listener.accept().await.unwrap();
            tokio::spawn(converse(router.clone(), stream, PATIENCE, draining.subscribe()));
            let mut reply = String::new();
            timeout(Duration::from_secs(10), client.read_to_string(&mut reply)).await.unwrap().unwrap();
            assert_eq!(reply.split(' ').nth(1), status);
        }
    }
}
