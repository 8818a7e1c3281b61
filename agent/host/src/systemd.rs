//! systemd, over D-Bus.

use crate::command;
use agent_ports::fault::Fault;
use agent_ports::{INPUTS_VARIABLE, Job, PortResult, Process, Systemd, Unit, Verb, paths};
use async_trait::async_trait;
use futures_util::{StreamExt, try_join};
use nix::time::{ClockId, clock_gettime};
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::timeout;
use zbus::proxy::CacheProperties;
use zbus::{Connection, OwnedObjectPath};
use zbus_systemd::systemd1::{ManagerProxy, ServiceProxy, UnitProxy};

/// A reload on a busy node takes seconds.
const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// A job that takes longer is left queued, and the next pass says what it waits for.
const JOB_PATIENCE: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct SystemBus {
    manager: Mutex<Option<ManagerProxy<'static>>>,
}

impl SystemBus {
    async fn manager(&self) -> zbus::Result<ManagerProxy<'static>> {
        let mut cached = self.manager.lock().await;
        if let Some(manager) = &*cached {
            return Ok(manager.clone());
        }
        let connection = zbus::connection::Builder::system().build().await?;
        let manager = ManagerProxy::builder(&connection)
            .cache_properties(CacheProperties::No)
            .build()
            .await?;
        // Without a subscriber systemd sends no JobRemoved. The subscription lasts as long as the connection.
        manager.subscribe().await?;
        Ok(cached.insert(manager).clone())
    }

    async fn call<T, F>(&self, call: &str, target: &str, work: impl FnOnce(ManagerProxy<'static>) -> F) -> PortResult<T>
    where
        F: Future<Output = zbus::Result<T>>,
    {
        let message = match timeout(CALL_DEADLINE, async { work(self.manager().await?).await }).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) if is_refusal(&error) => return Err(Fault::local(call, target, error)),
            Ok(Err(error)) => format!("D-Bus: {error}"),
            Err(_) => "systemd does not answer over D-Bus".into(),
        };
        // The bus may have restarted.
        self.manager.lock().await.take();
        Err(Fault::local(call, target, message))
    }
}

/// Whether the peer answered with an error, as opposed to the connection failing.
fn is_refusal(error: &zbus::Error) -> bool {
    matches!(
        error,
        zbus::Error::MethodError(..) | zbus::Error::FDO(_) | zbus::Error::DBus(_)
    )
}

async fn unit_at(connection: &Connection, path: OwnedObjectPath) -> zbus::Result<UnitProxy<'static>> {
    UnitProxy::builder(connection)
        .path(path)
        .cache_properties(CacheProperties::No)
        .build()
        .await
}

/// Whether the unit is enabled now. Its own property would not do, as that is cached until the next reload.
async fn file_state(manager: &ManagerProxy<'_>, name: &str, load_state: &str) -> zbus::Result<String> {
    // The usual link spares a question for which systemd reads every unit's links, and logs a warning for each unit
    // file that only root may read. A masked unit keeps its link, but then it is not loaded, or its file is empty.
    let link = tokio::fs::metadata(paths::boot_link(name)).await;
    if load_state == "loaded" && link.is_ok_and(|file| file.len() > 0) {
        return Ok("enabled".into());
    }
    match manager.get_unit_file_state(name.into()).await {
        Err(error) if is_refusal(&error) => Ok(String::new()),
        state => state,
    }
}

fn inputs<'a>(environment: impl IntoIterator<Item = &'a str>) -> Option<String> {
    environment
        .into_iter()
        .filter_map(|pair| pair.strip_prefix(INPUTS_VARIABLE)?.strip_prefix('='))
        .last()
        .map(String::from)
}

/// `None` for a process that is gone or going.
async fn process(pid: u32, started_micros: u64) -> Option<Process> {
    let read = async |file| {
        Some(String::from_utf8_lossy(&tokio::fs::read(format!("/proc/{pid}/{file}")).await.ok()?).into_owned())
    };
    let environment = read("environ").await.filter(|environment| !environment.is_empty())?;
    let now = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).ok()?);
    Some(Process {
        inputs: inputs(environment.split('\0')),
        arguments: read("cmdline")
            .await?
            .split_terminator('\0')
            .map(String::from)
            .collect(),
        age: now.saturating_sub(Duration::from_micros(started_micros)),
    })
}

async fn failed_command(service: &ServiceProxy<'_>) -> zbus::Result<Option<String>> {
    for (_, words, may_fail, .., code, status) in service.exec_start_pre().await? {
        if status != 0 && !may_fail {
            let how = if code == nix::libc::CLD_EXITED {
                "exits with"
            } else {
                "is ended by signal"
            };
            return Ok(Some(format!("`{}` {how} {status}", words.join(" "))));
        }
    }
    Ok(None)
}

#[async_trait]
impl Systemd for SystemBus {
    async fn unit(&self, name: &str) -> PortResult<Unit> {
        self.call("inspect", name, |manager| async move {
            let connection = manager.inner().connection();
            let path = manager.load_unit(name.into()).await?;
            let unit = unit_at(connection, path.clone()).await?;
            // Sent together, the questions wake the bus and systemd once and not once each.
            let (load_state, needs_reload, (job, _), active_state, sub_state) = try_join!(
                unit.load_state(),
                unit.need_daemon_reload(),
                unit.job(),
                unit.active_state(),
                unit.sub_state()
            )?;
            let file_state = file_state(&manager, name, &load_state).await?;
            let has_job = job != 0;
            let common = Unit {
                load_state,
                file_state,
                needs_reload,
                has_job,
                active_state,
                sub_state,
                ..Unit::default()
            };
            if !name.ends_with(".service") {
                return Ok(common);
            }
            let service = ServiceProxy::builder(connection)
                .path(path)
                .cache_properties(CacheProperties::No)
                .build()
                .await?;
            let (environment, result, restarts, pid, started) = try_join!(
                service.environment(),
                service.result(),
                service.n_restarts(),
                service.main_pid(),
                service.exec_main_start_timestamp_monotonic()
            )?;
            let loaded_inputs = inputs(environment.iter().map(String::as_str));
            let failed_command = if pid == 0 {
                failed_command(&service).await?
            } else {
                None
            };
            Ok(Unit {
                failed_command,
                loaded_inputs,
                result,
                restarts,
                process: process(pid, started).await,
                ..common
            })
        })
        .await
    }

    async fn jobs(&self) -> PortResult<Vec<Job>> {
        self.call("list", "systemd's jobs", |manager| async move {
            let mut jobs = Vec::new();
            for (_, unit, kind, state, _, path) in manager.list_jobs().await? {
                // A stop does not wait for what its unit is after, and a shutdown has too many to ask about each.
                let after = match &*kind {
                    "stop" => Vec::new(),
                    _ => unit_at(manager.inner().connection(), path).await?.after().await?,
                };
                jobs.push(Job {
                    unit,
                    running: state == "running",
                    after,
                });
            }
            Ok(jobs)
        })
        .await
    }

    async fn reload(&self) -> PortResult<()> {
        self.call("reload", "systemd", |manager| async move { manager.reload().await })
            .await
    }

    async fn enable(&self, name: &str) -> PortResult<()> {
        self.call("enable", name, |manager| async move {
            manager
                .enable_unit_files(vec![name.into()], false, false)
                .await
                .map(drop)
        })
        .await
    }

    async fn enable_on_disk(&self, name: &str) -> PortResult<()> {
        let run = async {
            let mut systemctl = command::new("systemctl")?;
            systemctl
                .args(["--root=/", "enable", "--", name])
                .env("SYSTEMCTL_SKIP_SYSV", "1");
            command::stdout(command::output_within(systemctl, 30).await?)
        };
        run.await.map(drop).map_err(|error| Fault::local("enable", name, error))
    }

    async fn disable(&self, name: &str) -> PortResult<()> {
        self.call("disable", name, |manager| async move {
            manager.disable_unit_files(vec![name.into()], false).await.map(drop)
        })
        .await
    }

    async fn run(&self, verb: Verb, name: &str) -> PortResult<Option<String>> {
        self.call(
            if verb == Verb::Stop { "stop" } else { "start" },
            name,
            |manager| async move {
                // The job can end before its path is returned, so listen first.
                let mut ended = manager.receive_job_removed().await?;
                if verb != Verb::Stop {
                    // This fails for a unit that is not in memory, which then has no limit to clear.
                    manager.reset_failed_unit(name.into()).await.ok();
                }
                let job = match verb {
                    Verb::Start => manager.start_unit(name.into(), "replace".into()).await?,
                    Verb::Restart => manager.restart_unit(name.into(), "replace".into()).await?,
                    Verb::Stop => manager.stop_unit(name.into(), "replace".into()).await?,
                };
                let result = async {
                    while let Some(signal) = ended.next().await {
                        if let Some(signal) = signal.args().ok().filter(|signal| signal.job == job) {
                            return Some(signal.result);
                        }
                    }
                    None
                };
                Ok(timeout(JOB_PATIENCE, result).await.ok().flatten())
            },
        )
        .await
    }

    async fn journal(&self, name: &str, lines: usize) -> PortResult<String> {
        journalctl(name, lines, &["--output=short-iso-precise", &format!("--unit={name}")]).await
    }

    async fn log(&self, name: &str, lines: usize) -> PortResult<Vec<String>> {
        let text = journalctl(
            name,
            lines,
            &["--boot", "--output=cat", &format!("_SYSTEMD_UNIT={name}")],
        )
        .await?;
        Ok(text.lines().map(String::from).collect())
    }
}

/// The journal has no D-Bus interface for reading.
async fn journalctl(unit: &str, lines: usize, arguments: &[&str]) -> PortResult<String> {
    let read = async {
        let mut command = command::new("journalctl")?;
        command.args(["--quiet", &format!("--lines={lines}")]).args(arguments);
        command::stdout(command::output_within(command, 20).await?)
    };
    read.await
        .map_err(|error| Fault::local("read the journal of", unit, error))
}
