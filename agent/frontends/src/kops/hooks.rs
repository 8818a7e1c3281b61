//! Hooks: the user's own units.

use super::{Done, Draft};
use crate::fields::Fields;
use agent_model::render::{self, quote};
use agent_ports::names::is_word;
use std::collections::{BTreeMap, BTreeSet};

const UNIT_KINDS: [&str; 11] = [
    "automount",
    "device",
    "mount",
    "path",
    "scope",
    "service",
    "slice",
    "socket",
    "swap",
    "target",
    "timer",
];

pub(crate) fn unit_name(name: &str) -> Result<String, String> {
    let has_kind = name
        .rsplit_once('.')
        .is_some_and(|(_, kind)| UNIT_KINDS.contains(&kind));
    let unit = if has_kind {
        name.into()
    } else {
        format!("{name}.service")
    };
    is_word(&unit, "-_.@:\\", 255)
        .then_some(unit)
        .ok_or(format!("{name:?} is not a unit's name"))
}

/// The rest of the unit for a hook that is a container.
fn container(name: &str, action: &mut Fields) -> Result<String, String> {
    let mut image = action
        .take_text("image")
        .ok_or(format!("the hook {name} names no image"))?;
    if !image.contains('/') {
        image.insert_str(0, "docker.io/library/");
    }
    if !image.contains(':') {
        image += ":latest";
    }
    let binds = [
        ("/", "/rootfs", "rslave"),
        ("/var/run/dbus", "/var/run/dbus", "rprivate"),
        ("/run/systemd", "/run/systemd", "rprivate"),
    ];
    let mut words = Vec::from(
        binds.map(|(from, to, sharing)| format!("--mount=type=bind,src={from},dst={to},options=rbind:{sharing}")),
    );
    let environment: BTreeMap<String, String> = action.take_as("environment");
    words.extend(environment.iter().map(|(name, value)| format!("--env={name}={value}")));
    words.extend(
        [image.clone(), name.into()]
            .into_iter()
            .chain(action.strings("command")),
    );
    let words: Vec<_> = words.iter().map(|word| quote(word)).collect();
    Ok(format!(
        "Requires=containerd.service\nAfter=containerd.service\n\n[Service]\nType=oneshot\n\
         ExecStartPre=ctr --namespace k8s.io image pull {}\n\
         ExecStart=ctr --namespace k8s.io run --rm --net-host --privileged {}\n\n[Install]\nWantedBy=multi-user.target\n",
        quote(&image),
        words.join(" ")
    ))
}

/// The text of a hook's unit, and what is left unread of its container.
pub(crate) fn unit_text(name: &str, hook: &mut Fields) -> Result<(String, Fields), String> {
    let mut text = format!("[Unit]\nDescription=kOps hook {name}\n");
    for (key, setting) in [("requires", "Requires"), ("before", "Before")] {
        for value in hook.strings(key) {
            text += &format!("{setting}={}\n", value.replace(char::is_control, " "));
        }
    }
    let manifest = hook.string("manifest");
    let is_container = hook.has("execContainer");
    let mut action = hook.section("execContainer");
    let is_raw = hook.is_on("useRawManifest");
    if manifest.is_empty() && !is_container {
        return Err(format!("the hook {name} has neither a manifest nor a container"));
    }
    if is_raw {
        text = manifest;
    } else if is_container {
        text += &container(name, &mut action)?;
    } else {
        text += &format!("\n[Service]\n{manifest}\n");
    }
    Ok((text, action))
}

pub(crate) fn has_setting(unit: &str, key: &str, value: &str) -> bool {
    let mut settings = unit.lines().filter_map(|line| line.split_once('='));
    settings.any(|(name, values)| name.trim() == key && values.split_whitespace().any(|word| word == value))
}

impl Draft<'_> {
    /// The group's come first, and replace the cluster's of the same name.
    pub(super) fn hooks(&mut self) -> Done {
        let lists: Vec<Option<Vec<serde_json::Value>>> = self.config.take_as("Hooks");
        let mut seen = BTreeSet::new();
        for (list, hooks) in lists.into_iter().enumerate() {
            for (index, hook) in hooks.into_iter().flatten().enumerate() {
                let mut hook = Fields::new(format!("Hooks[{list}][{index}]."), hook);
                let name = hook
                    .take_text("name")
                    .unwrap_or(format!("kops-hook-{index}{}", if list == 0 { "-ig" } else { "" }));
                if seen.insert(unit_name(&name)?) {
                    self.hook(&name, hook)?;
                }
            }
        }
        Ok(())
    }

    fn hook(&mut self, name: &str, mut hook: Fields) -> Done {
        let unit = unit_name(name)?;
        if [render::kubelet::UNIT, render::containerd::UNIT].contains(&&*unit) && self.sets_up(&unit) {
            self.unsupported.push(format!(
                "the hook {name}, which would replace a unit that the agent writes"
            ));
            return Ok(());
        } else if hook.take_as::<Option<bool>>("enabled") == Some(false) {
            self.machine.extras.unwanted_units.push(unit);
            return Ok(());
        }
        let (text, action) = unit_text(name, &mut hook)?;
        if unit.contains("@.") {
            // A template cannot be started.
            self.machine
                .extras
                .add_file(format!("{}/{unit}", agent_ports::paths::UNITS), text);
        } else {
            let job = self.machine.extras.add_job(&unit, &text, "");
            job.runs_each_boot = !text.contains("[Install]");
            job.precedes_kubelet = has_setting(&text, "Before", render::kubelet::UNIT);
        }
        // kOps has already left out those for other roles.
        hook.ignore(&["roles"]);
        self.done_with(hook);
        self.done_with(action);
        Ok(())
    }

    fn sets_up(&self, unit: &str) -> bool {
        unit == render::kubelet::UNIT || self.runtime.setup != agent_model::plan::RuntimeSetup::External
    }
}
