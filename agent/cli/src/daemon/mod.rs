//! `agent run`.

mod announce;
mod connections;
mod control;
mod environment;
mod server;
mod shared;

use crate::output::Exit;
use crate::{Options, wiring};
use agent_core::Agent;
use agent_engine::Board;
use agent_host::DiskEvents;
use anyhow::Context;
use sd_notify::NotifyState;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

pub async fn run(options: &Options) -> anyhow::Result<Exit> {
    wiring::require_root("run")?;
    start_logging();
    let _lock = lock()?;
    let listener = listen(&options.socket)?;
    let (ports, aws) = wiring::ports()?;
    let agent = Agent::new(ports.clone(), &options.config, fastrand::u64(..));
    let handle = agent.handle();
    let board = handle.board.clone();
    let shared = shared::Shared {
        handle: handle.clone(),
        ports: ports.clone(),
        aws,
        boot_config: options.config.clone(),
    };
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    // Ready means "answers on its socket". Waiting for the node would hold up cloud-init,
    // and deadlock with any unit that is ordered after cloud-init.
    notify(NotifyState::Ready);
    tracing::info!("bootstrap-agent {} started", env!("CARGO_PKG_VERSION"));
    tokio::select! {
        () = agent.run() => {}
        () = announce::forever(&ports, &board, &options.socket) => {}
        () = hint_at_disks(&board) => {}
        () = server::serve_metrics(&shared) => {}
        never = server::serve_socket(listener, &shared) => match never {},
        error = environment::adopt(&handle) => return Err(error).context("cannot start again with the boot config's variables"),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    // Nothing is undone: the node goes on as it is without the agent.
    notify(NotifyState::Stopping);
    announce::save(&ports, &board.status(ports.host.now()), &options.socket).await;
    Ok(Exit::Success)
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

/// Only our own events are logged. Those of libraries may hold headers and credentials.
fn start_logging() {
    let ours = Targets::new().with_target("agent", LevelFilter::INFO);
    let journal = std::env::var_os("JOURNAL_STREAM").and_then(|_| tracing_journald::layer().ok());
    let stderr = journal.is_none().then(|| {
        tracing_subscriber::fmt::layer()
            .with_target(false)
            .with_writer(std::io::stderr)
    });
    let journal = journal.map(|layer| {
        layer
            .with_field_prefix(None)
            .with_syslog_identifier("bootstrap-agent".into())
    });
    tracing_subscriber::registry()
        .with(ours)
        .with(journal)
        .with(stderr)
        .init();
}

/// The lock is held for as long as the file is open, so that neither a second daemon nor a reset works beside one.
pub fn lock() -> anyhow::Result<File> {
    let lock_path = Path::new(agent_ports::paths::SOCKET).with_file_name("lock");
    create_parent(&lock_path)?;
    let lock = File::create(&lock_path).with_context(|| format!("cannot open {}", lock_path.display()))?;
    // Anyone who can open the file can hold the lock.
    lock.set_permissions(Permissions::from_mode(0o600))?;
    lock.try_lock().context("another agent is running on this machine")?;
    Ok(lock)
}

fn create_parent(path: &Path) -> anyhow::Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))
}

fn listen(socket: &Path) -> anyhow::Result<UnixListener> {
    create_parent(socket)?;
    fs::remove_file(socket).ok();
    let listener = UnixListener::bind(socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    // A status holds no secret, and whatever changes anything is refused unless root asks.
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    Ok(listener)
}

async fn hint_at_disks(board: &Board) {
    let watch = async {
        let events = DiskEvents::open()?;
        loop {
            events.next().await?;
            board.disks_changed();
        }
    };
    let Err(error): std::io::Result<std::convert::Infallible> = watch.await;
    tracing::warn!("no disk events from the kernel, so timers alone will notice disks: {error}");
    std::future::pending().await
}
