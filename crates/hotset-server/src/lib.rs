//! An OpenAI-compatible server for one [`hotset::Model`].
//!
//! ```no_run
//! use hotset_server::{Config, Server};
//!
//! let server = Server::bind("127.0.0.1", 8080, Config::new("tiny"))?;
//! server.run(hotset::Model::open("tiny.gguf")?, || ())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod answer;
mod chat;
mod completions;
mod error;
mod guard;
mod metrics;
mod parameters;
mod routes;

use std::{
    io,
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::serve::ListenerExt;
use hotset::Model;
use metrics::Metrics;
use tokio::sync::{Notify, Semaphore};

/// How to serve.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// What the model is called in answers.
    pub name: String,
    /// What clients must send as a bearer token. Any address but loopback needs one.
    pub api_key: Option<String>,
    /// The most sequences that run or wait at once. Past that, requests get 429.
    pub max_queue: u16,
}

impl Config {
    /// No key, and a queue of 256.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), api_key: None, max_queue: 256 }
    }
}

/// Why a server could not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Others could reach the address, and there is no key.
    #[error("anyone who can reach {0} could use the model; set --api-key or HOTSET_API_KEY")]
    NeedsKey(SocketAddr),
    /// The key could not be sent in a header.
    #[error("an API key must be one or more printable ASCII characters, without spaces")]
    BadKey,
    /// The address is unknown or taken.
    #[error("cannot listen on {0} ({1}); choose another --host or --port")]
    Listen(String, io::Error),
    /// The model has no usable tokenizer.
    #[error(transparent)]
    Model(#[from] hotset::Error),
    /// The system refused a thread, a socket or a signal.
    #[error(transparent)]
    System(#[from] io::Error),
}

/// A bound address. Binding comes before loading, so that a taken port is reported at once.
pub struct Server {
    listener: TcpListener,
    config: Config,
}

struct App {
    model: Model,
    config: Config,
    /// A permit for each sequence.
    queue: Arc<Semaphore>,
    metrics: Metrics,
    started: u64,
}

impl Server {
    /// Listens on `host`. With port 0 the system chooses one.
    pub fn bind(host: &str, port: u16, config: Config) -> Result<Self, Error> {
        let is_bad =
            |key: &String| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic());
        if config.api_key.as_ref().is_some_and(is_bad) {
            return Err(Error::BadKey);
        }
        let failed = |cause| Error::Listen(format!("{host}:{port}"), cause);
        let addresses: Vec<_> = (host, port).to_socket_addrs().map_err(failed)?.collect();
        match addresses.iter().find(|address| !address.ip().is_loopback()) {
            Some(open) if config.api_key.is_none() => Err(Error::NeedsKey(*open)),
            _ => Ok(Self { listener: TcpListener::bind(&addresses[..]).map_err(failed)?, config }),
        }
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves `model` until SIGTERM or Ctrl-C, then finishes the requests that it has. A second
    /// signal ends it at once. `on_ready` is called when requests and signals are being taken.
    pub fn run(self, model: Model, on_ready: impl FnOnce()) -> Result<(), Error> {
        /// For the last answers to leave. A connection that is silent after that is dropped.
        const LAST_WRITES: Duration = Duration::from_secs(5);
        let Self { listener, config } = self;
        model.tokenizer()?.prepare().map_err(hotset::Error::from)?;
        // The first tokens prepare the head.
        model.generate(vec![0]).max_tokens(2).ignore_eos(true).complete()?;
        let (places, queue) = (config.max_queue, Arc::new(Semaphore::new(config.max_queue.into())));
        let app =
            App { model, config, queue: queue.clone(), metrics: Metrics::new(), started: now() };

        // One thread: every other core is better spent on the model.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(2)
            .enable_all()
            .build()?;
        runtime.block_on(async {
            listener.set_nonblocking(true)?;
            let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(tune);
            let (mut signalled, draining) = (signals()?, Arc::new(Notify::new()));
            let serving = axum::serve(listener, routes::router(Arc::new(app)))
                .with_graceful_shutdown(draining.clone().notified_owned());
            let drained = async {
                while queue.available_permits() < usize::from(places) {
                    tokio::time::sleep(LAST_WRITES / 50).await;
                }
                tokio::time::sleep(LAST_WRITES).await;
            };
            let stopping = async {
                signalled().await;
                draining.notify_one();
                tokio::select! { () = signalled() => {}, () = drained => {} }
            };
            on_ready();
            tokio::select! { result = serving => Ok(result?), () = stopping => Ok(()) }
        })
    }
}

/// Events leave at once, and a client that stops reading them loses its places in the queue.
fn tune(socket: &mut tokio::net::TcpStream) {
    // Without these a connection still works.
    let _ = socket.set_nodelay(true);
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&*socket).set_tcp_user_timeout(Some(Duration::from_secs(60)));
}

#[cfg(unix)]
fn signals() -> io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} })
}

#[cfg(windows)]
fn signals() -> io::Result<impl AsyncFnMut()> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move || _ = interrupt.recv().await)
}

/// Seconds since 1970.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
