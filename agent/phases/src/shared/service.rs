//! Bringing a systemd service to run with its rendered files: write, enable, reload, start, check.

use super::files;
use agent_model::file::File;
use agent_model::finding::{Code, Finding};
use agent_model::render::Service;
use agent_ports::{Job, PortResult, Ports, Unit, Verb};
use std::fmt;

pub struct Seen {
    pub stale_files: Vec<File>,
    pub unit: UnitSeen,
}

/// A unit, with what it takes to explain its state.
pub struct UnitSeen {
    pub name: String,
    pub state: Unit,
    /// `is_on_disk` and `is_masked` are read from the disk, since systemd's view may be stale either way.
    pub is_on_disk: bool,
    is_masked: bool,
    jobs: Vec<Job>,
    log: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Write(File),
    Remove(&'static str),
    Reload,
    Enable(&'static str),
    Run(Verb, &'static str),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write(file) => write!(f, "write {}", file.path),
            Self::Remove(path) => write!(f, "remove {path}"),
            Self::Reload => write!(f, "reload systemd"),
            Self::Enable(unit) => write!(f, "enable {unit}"),
            Self::Run(Verb::Start, unit) => write!(f, "start {unit}"),
            Self::Run(Verb::Restart, unit) => write!(f, "restart {unit}"),
            Self::Run(Verb::Stop, unit) => write!(f, "stop {unit}"),
        }
    }
}

pub async fn observe(ports: &Ports, service: &Service) -> PortResult<Seen> {
    Ok(Seen {
        stale_files: files::stale(ports, &service.files).await?,
        unit: UnitSeen::read(ports, service.unit).await?,
    })
}

/// A unit's last three lines. Secrets are removed from a longer stretch first, since a key spans many lines.
async fn log_tail(ports: &Ports, unit: &str) -> Vec<String> {
    let raw = ports.systemd.log(unit, 100).await.unwrap_or_default();
    let log = agent_model::redact::secrets(&raw.join("\n"));
    let lines: Vec<String> = log.lines().map(String::from).collect();
    lines[lines.len().saturating_sub(3)..].into()
}

impl UnitSeen {
    /// Only what the disk says, for where systemd may not run.
    pub async fn on_disk(ports: &Ports, name: &str) -> PortResult<Self> {
        let mut files = Vec::new();
        for root in ["/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"] {
            files.extend(ports.files.read(&format!("{root}/systemd/system/{name}")).await?);
        }
        // A link to /dev/null reads as an empty file, and systemd takes either for a mask.
        let is_masked = files.iter().any(|file| file.bytes.is_empty());
        Ok(Self {
            name: name.into(),
            state: Unit::default(),
            is_on_disk: !files.is_empty(),
            is_masked,
            jobs: Vec::new(),
            log: Vec::new(),
        })
    }

    pub async fn read(ports: &Ports, name: &str) -> PortResult<Self> {
        let state = ports.systemd.unit(name).await?;
        let on_disk = Self::on_disk(ports, name).await?;
        let jobs = if state.has_job {
            ports.systemd.jobs().await?
        } else {
            Vec::new()
        };
        let young = state.process.as_ref().is_none_or(|process| process.age.as_secs() < 60);
        let troubled = young && (state.restarts > 0 || state.active_state == "failed");
        let log = if troubled {
            log_tail(ports, name).await
        } else {
            Vec::new()
        };
        Ok(Self {
            state,
            jobs,
            log,
            ..on_disk
        })
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.state.active_state.as_str(), "inactive" | "failed")
    }

    pub fn needs_enabling(&self) -> bool {
        matches!(
            self.state.file_state.as_str(),
            "" | "disabled" | "enabled-runtime" | "linked"
        )
    }

    pub fn masked(&self) -> Option<Finding> {
        if !self.is_masked {
            return None;
        }
        let name = &self.name;
        let finding = Finding::new(Code::UnitMasked, format!("{name} is masked"));
        Some(finding.fixed_by(format!("systemctl unmask {name}")))
    }

    /// Follows the ordering from our queued job to the running job that holds it up.
    pub fn job_in_the_way(&self) -> Option<Finding> {
        let mut chain = vec![self.jobs.iter().find(|job| job.unit == self.name && !job.running)?];
        while let Some(last) = chain.last().filter(|job| !job.running) {
            let earlier = self
                .jobs
                .iter()
                .filter(|job| last.after.contains(&job.unit) && !chain.contains(job));
            let Some(next) = earlier.max_by_key(|job| job.running) else {
                break;
            };
            chain.push(next);
        }
        let units: Vec<&str> = chain.iter().map(|job| job.unit.as_str()).collect();
        let [_ours, .., culprit] = units[..] else {
            return None;
        };
        let finding = Finding::new(
            Code::UnitJobWaiting,
            format!("{} cannot start until {culprit} has finished", self.name),
        );
        Some(finding.with("ordering", units.join(" after ")))
    }

    pub fn failing(&self, how: impl fmt::Display) -> Finding {
        let Unit {
            active_state,
            sub_state,
            result,
            restarts,
            ..
        } = &self.state;
        let name = &self.name;
        let finding = match &self.state.failed_command {
            Some(command) => Finding::new(
                Code::UnitCommandFails,
                format!("{name} cannot start, as its ExecStartPre {command}"),
            )
            .fixed_by(format!(
                "Correct or remove that command. `systemctl cat {name}` shows which file has it."
            )),
            None => Finding::new(Code::UnitFailing, format!("{name} {how}"))
                .fixed_by(format!("Act on its log: journalctl -u {name} -n 50")),
        };
        let finding = finding.with(
            "state",
            format!("{active_state} ({sub_state}), result {result}, {restarts} restarts"),
        );
        // A unit that keeps exiting says the same thing each time.
        self.log
            .chunk_by(|a, b| a == b)
            .filter_map(<[_]>::first)
            .fold(finding, |finding, line| finding.with("log", line))
    }

    /// Why it is not running, if it is not.
    pub fn trouble(&self) -> Option<Finding> {
        let unit = &self.state;
        if unit.active_state == "active" && unit.process.is_some() && !unit.has_job {
            return None;
        }
        if unit.result == "start-limit-hit" {
            return Some(self.failing("has hit its start limit"));
        }
        if self.is_stopped() && !unit.has_job {
            return Some(self.failing("is not running"));
        }
        let how = if unit.restarts > 0 {
            "keeps exiting"
        } else {
            "is not running yet"
        };
        Some(self.job_in_the_way().unwrap_or_else(|| self.failing(how)))
    }
}

/// The changes owed to the service. `stopping` says that the caller is about to stop it.
pub fn changes(service: &Service, seen: &Seen, stopping: bool) -> Result<Vec<Change>, Finding> {
    if let Some(finding) = seen.unit.masked() {
        return Err(finding);
    }
    let unit = &seen.unit.state;
    let is_current = |inputs: &Option<String>| inputs.as_ref() == Some(&service.inputs);
    let is_outdated = unit
        .process
        .as_ref()
        .is_some_and(|process| !is_current(&process.inputs));
    let run = if stopping {
        Some(Verb::Start)
    } else if unit.has_job {
        None
    } else if seen.unit.is_stopped() {
        Some(Verb::Start)
    } else if unit.active_state == "active" && is_outdated {
        Some(Verb::Restart)
    } else {
        None
    };
    let mut changes: Vec<Change> = seen.stale_files.iter().cloned().map(Change::Write).collect();
    // systemd calls every unit stale once any unit is enabled. A reload can disturb running containers,
    // so that alone earns one only when we are about to start something.
    if !is_current(&unit.loaded_inputs) || unit.load_state != "loaded" || (unit.needs_reload && run.is_some()) {
        changes.push(Change::Reload);
    }
    if seen.unit.needs_enabling() {
        // Where systemd knows the unit, enabling comes first, so that any reload lets it see the new link too.
        let place = if unit.load_state == "loaded" {
            seen.stale_files.len()
        } else {
            changes.len()
        };
        changes.insert(place, Change::Enable(service.unit));
    }
    if let Some(verb) = run {
        changes.push(Change::Run(verb, service.unit));
    }
    // With our files in place and loaded, another reload would change nothing.
    if seen.stale_files.is_empty() && !unit.needs_reload && matches!(unit.load_state.as_str(), "bad-setting" | "error")
    {
        return Err(seen.unit.failing(format!("does not load: {}", unit.load_state)));
    }
    Ok(changes)
}

pub async fn apply(ports: &Ports, change: &Change) -> Result<(), Finding> {
    match change {
        Change::Write(file) => files::install(ports, file).await,
        Change::Remove(path) => Ok(ports.files.remove(path).await?),
        Change::Reload => Ok(ports.systemd.reload().await?),
        Change::Enable(unit) => Ok(ports.systemd.enable_on_disk(unit).await?),
        Change::Run(verb, unit) => run(ports, *verb, unit).await,
    }
}

pub async fn run(ports: &Ports, verb: Verb, unit: &str) -> Result<(), Finding> {
    match ports.systemd.run(verb, unit).await?.as_deref() {
        // A job that is still queued shows in the next pass, with whatever holds it up.
        None | Some("done") => Ok(()),
        Some(result) => {
            let mut seen = UnitSeen::read(ports, unit).await?;
            seen.log = log_tail(ports, unit).await;
            Err(seen.failing(format!("does not start: its job ended with \"{result}\"")))
        }
    }
}
