//! As much of systemd as can go wrong: it knows only what it has loaded, and a process keeps what it started with.

use super::Machine;
use super::power::Unsynced;
use agent_ports::{INPUTS_VARIABLE, Job, Process, Unit, Verb, paths};
use tokio::time::Instant;

pub const CONTAINERD: &str = "containerd.service";
pub const KUBELET: &str = "kubelet.service";

#[derive(Default)]
pub struct Service {
    pub enabled: bool,
    /// It exits with this line in its log.
    pub crashes_with: Option<String>,
    /// It is ordered after this unit, whose job does not end.
    pub held_up_by: Option<String>,
    /// Its `ExecStartPre`, which exits with 1.
    pub failing_command: Option<String>,
    pub hit_start_limit: bool,
    /// It has a job, and this active state meanwhile.
    pub busy_as: Option<&'static str>,
    /// The unit file and its drop-in, as of the last reload.
    loaded: Option<String>,
    /// The text that it was started from, and when.
    pub(super) running: Option<(String, Instant)>,
    queued: bool,
}

impl Service {
    pub(super) fn enabled() -> Self {
        Self {
            enabled: true,
            ..Self::default()
        }
    }
}

fn inputs(unit_text: &str) -> Option<String> {
    unit_text
        .lines()
        .find_map(|line| line.strip_prefix(&format!("Environment={INPUTS_VARIABLE}=")))
        .map(String::from)
}

impl Machine {
    pub fn service(&mut self, name: &str) -> &mut Service {
        if !self.services.contains_key(name) {
            self.services.insert(name.into(), Service::default());
        }
        self.services.get_mut(name).unwrap()
    }

    /// Empty if it is masked.
    fn unit_text(&self, name: &str) -> Option<String> {
        let unit = ["/etc", "/usr/lib"]
            .iter()
            .find_map(|root| self.text(&format!("{root}/systemd/system/{name}")))?;
        let drop_in = self
            .text(&format!("/etc/systemd/system/{name}.d/90-bootstrap-agent.conf"))
            .unwrap_or_default();
        let flags = drop_in.lines().filter_map(|line| {
            self.text(
                line.strip_prefix("EnvironmentFile=")
                    .filter(|it| it.contains("kubelet"))?,
            )
        });
        let flags: String = flags.collect();
        Some(if unit.is_empty() {
            unit
        } else {
            unit + &drop_in + &flags
        })
    }

    pub fn reload(&mut self) {
        self.has_stale_units = false;
        for name in &Vec::from_iter(self.services.keys().cloned()) {
            self.service(name).loaded = self.unit_text(name);
            // One that keeps exiting is started again from what is loaded now.
            if self.crash(name).is_some() && self.service(name).running.take().is_some() {
                self.start(name);
            }
        }
    }

    pub(crate) fn enable(&mut self, name: &str) -> Result<(), String> {
        self.service(name)
            .loaded
            .as_ref()
            .ok_or(format!("Could not find the requested service {name}"))?;
        if !std::mem::replace(&mut self.service(name).enabled, true) {
            self.note_unsynced(Unsynced::Enabling(name.into()));
        }
        Ok(())
    }

    pub fn stop(&mut self, name: &str) {
        self.service(name).running = None;
        self.service(name).queued = false;
    }

    pub fn start(&mut self, name: &str) {
        let loaded = self
            .services
            .get(name)
            .and_then(|it| it.loaded.as_deref())
            .unwrap_or_default();
        let mut needed = loaded
            .lines()
            .filter_map(|line| line.strip_prefix("ConditionPathIsMountPoint="));
        let mut files = loaded
            .lines()
            .filter_map(|line| line.strip_prefix("ConditionPathExists="));
        let may_start = needed.all(|path| self.mounts.iter().any(|it| it.path == path))
            && files.all(|path| self.files.contains_key(path))
            && (!loaded.contains("ExecCondition=grep") || self.text(paths::DISK_OWNER) == Some(self.uuid.clone()));
        let service = self.service(name);
        service.queued = service.held_up_by.is_some();
        if may_start && !service.queued && service.running.is_none() {
            service.running = service
                .loaded
                .clone()
                .filter(|text| !text.is_empty())
                .map(|text| (text, Instant::now()));
        }
    }

    pub(crate) fn run(&mut self, verb: Verb, name: &str) -> Result<Option<String>, String> {
        self.service(name)
            .loaded
            .as_ref()
            .filter(|text| !text.is_empty())
            .ok_or(format!("Unit {name} not found or masked"))?;
        if verb != Verb::Start {
            self.stop(name);
        }
        if verb != Verb::Stop {
            self.service(name).hit_start_limit = false;
            self.start(name);
        }
        Ok((!self.service(name).queued).then(|| "done".into()))
    }

    /// Why the service exits as soon as it starts, if it does.
    pub(crate) fn crash(&self, name: &str) -> Option<String> {
        self.services
            .get(name)?
            .crashes_with
            .clone()
            .or_else(|| self.services[name].failing_command.as_ref().map(|_| String::new()))
            .or_else(|| self.kubelet_crash().filter(|_| name == KUBELET))
    }

    pub fn is_up(&self, name: &str) -> bool {
        let running = self.services.get(name).and_then(|service| service.running.as_ref());
        running.is_some_and(|(_, since)| since.elapsed().as_secs() >= 1) && self.crash(name).is_none()
    }

    /// Whether it is up, and was started from the unit as it is on the disk now.
    pub(crate) fn runs_as_written(&self, name: &str) -> bool {
        self.is_up(name) && self.services[name].running.as_ref().map(|it| &it.0) == self.unit_text(name).as_ref()
    }

    pub(crate) fn unit(&mut self, name: &str) -> Unit {
        if self.service(name).loaded.is_none() && !self.has_old_systemd {
            self.service(name).loaded = self.unit_text(name);
        }
        if self.service(name).queued {
            self.start(name);
        }
        let (service, crashing) = (&self.services[name], self.crash(name).is_some());
        let (active_state, sub_state, result) = match &service.running {
            None if service.hit_start_limit => ("failed", "failed", "start-limit-hit"),
            None => ("inactive", "dead", "success"),
            Some(_) if crashing => ("activating", "auto-restart", "exit-code"),
            Some(_) => ("active", "running", "success"),
        };
        let (load_state, file_state) = match service.loaded.as_deref() {
            None => ("not-found", ""),
            Some("") => ("masked", "masked"),
            Some(text) if text.contains("Type=oneshot") && !text.contains("[Install]") => ("loaded", "static"),
            Some(_) => ("loaded", if service.enabled { "enabled" } else { "disabled" }),
        };
        let process = |(text, since): &(String, Instant)| {
            let arguments = text
                .split_whitespace()
                .filter(|word| word.starts_with("--"))
                .map(|word| word.trim_matches('"').into());
            Process {
                inputs: inputs(text),
                arguments: arguments.collect(),
                age: since.elapsed(),
            }
        };
        Unit {
            load_state: load_state.into(),
            active_state: service.busy_as.unwrap_or(active_state).into(),
            sub_state: sub_state.into(),
            file_state: file_state.into(),
            result: result.into(),
            restarts: if crashing && service.running.is_some() { 3 } else { 0 },
            needs_reload: self.has_stale_units || (service.loaded.is_some() && service.loaded != self.unit_text(name)),
            failed_command: service
                .failing_command
                .as_ref()
                .map(|command| format!("`{command}` exits with 1")),
            has_job: service.queued || service.busy_as.is_some(),
            loaded_inputs: service.loaded.as_deref().and_then(inputs),
            process: service.running.as_ref().filter(|_| !crashing).map(process),
        }
    }

    pub(crate) fn jobs(&self) -> Vec<Job> {
        let held = self
            .services
            .iter()
            .filter(|(_, it)| it.queued)
            .filter_map(|(name, it)| Some((name, it.held_up_by.clone()?)));
        let pair = |(name, other): (&String, String)| {
            [
                Job {
                    unit: name.to_string(),
                    running: false,
                    after: vec![other.clone()],
                },
                Job {
                    unit: other,
                    running: true,
                    after: vec![],
                },
            ]
        };
        let shutdown = self.shutdown_job.map(|unit| Job {
            unit: unit.into(),
            running: false,
            after: Vec::new(),
        });
        held.flat_map(pair).chain(shutdown).collect()
    }
}
