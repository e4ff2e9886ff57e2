//! What a port's clients may hold.
//!
//! A process has at most two public ports and one private port. Of its descriptors, 64 are set aside. Each public port
//! gets three eighths of the rest, and callers without the token get one eighth on the private port. The last eighth
//! and the 64 are for files, for starting workers, for local workers' mailboxes, and for the connections of workers and nodes.

use std::time::Duration;

use hyper_util::rt::{TokioExecutor, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustix::process::{Resource, getrlimit};

const RESERVED_DESCRIPTORS: u64 = 64;
/// The most that HTTP/1 buffers in each direction, and so the longest header.
const HTTP1_BUFFER_BYTES: usize = 128 << 10;
const HTTP2_HEADER_BYTES: u32 = 16 << 10;
/// An HTTP/2 reply is not asked for its next message while this much of it is unsent.
const HTTP2_SEND_BUFFER_BYTES: usize = 16 << 10;

/// The bounds on one port.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most connections that are open at once. It is a function because the descriptor limit can change.
    pub max_connections: fn() -> usize,
    /// The most memory that unfinished uploads and background requests hold, over all connections.
    pub max_held_bytes: usize,
    /// A connection is closed after waiting this long for its client to send or to read.
    pub silence: Duration,
    /// Replaces `silence` for a client that is to send, while the port is full or draining.
    pub send_grace: Duration,
    /// Replaces `silence` for a client that is to read, while the port is full or draining.
    pub read_grace: Duration,
}

impl Limits {
    /// For a port that anyone may call.
    pub fn public(silence: Duration) -> Self {
        Self {
            max_connections: || eighths_of_descriptors(3).min(8192),
            max_held_bytes: 512 << 20,
            silence,
            send_grace: Duration::from_secs(1),
            read_grace: Duration::from_secs(5),
        }
    }

    /// For a port that only Omni's own processes should call. They present their token as soon as they connect, so the
    /// grace is short, and a worker that queues behind a crowd soon has its turn.
    pub fn private(silence: Duration) -> Self {
        Self {
            max_connections: || eighths_of_descriptors(1).min(256),
            max_held_bytes: 16 << 20,
            send_grace: Duration::from_millis(100),
            ..Self::public(silence)
        }
    }
}

fn eighths_of_descriptors(eighths: usize) -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u32::MAX.into());
    (descriptors.saturating_sub(RESERVED_DESCRIPTORS) / 8).max(1) as usize * eighths
}

/// What a port speaks.
#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    /// HTTP/1.0 and 1.1.
    Http1,
    /// HTTP/2, for gRPC.
    Http2(Http2),
}

/// The settings in which HTTP/2 ports differ.
#[derive(Clone, Copy, Debug)]
pub struct Http2 {
    /// Calls at once on one connection. Clients queue any more.
    pub max_streams: u32,
    /// What a client may send ahead of the server's reading, for each call and for the connection.
    pub window_bytes: u32,
    /// The longest frame that a client may send.
    pub frame_bytes: u32,
    /// The time between pings.
    pub ping_interval: Duration,
    /// A connection is closed when a ping goes unanswered this long.
    pub ping_timeout: Duration,
}

impl Protocol {
    pub(crate) fn builder(self) -> Builder<TokioExecutor> {
        let mut builder = Builder::new(TokioExecutor::new());
        match self {
            Self::Http1 => {
                builder.http1().max_buf_size(HTTP1_BUFFER_BYTES);
                builder.http1_only()
            }
            Self::Http2(settings) => {
                builder
                    .http2()
                    .timer(TokioTimer::new())
                    .max_concurrent_streams(settings.max_streams)
                    .max_header_list_size(HTTP2_HEADER_BYTES)
                    .max_send_buf_size(HTTP2_SEND_BUFFER_BYTES)
                    .initial_stream_window_size(settings.window_bytes)
                    .initial_connection_window_size(settings.window_bytes)
                    .max_frame_size(settings.frame_bytes)
                    .keep_alive_interval(settings.ping_interval)
                    .keep_alive_timeout(settings.ping_timeout);
                builder.http2_only()
            }
        }
    }
}
