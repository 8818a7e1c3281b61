//! From kOps' hooks to a group's units.

use crate::fields::Fields;
use crate::kops::hooks::{has_setting, unit_name, unit_text};
use agent_model::json::{items, text};
use agent_model::redact;
use agent_model::render::kubelet::UNIT as KUBELET;
use agent_model::values::UnitName;
use serde_json::{Map, Value};
use std::collections::BTreeSet;

/// A group's own hook replaces the cluster's of the same name. `lost` collects what is not carried over.
pub fn units(role: &str, own: &[Value], of_cluster: &[Value], lost: &mut Vec<String>) -> Map<String, Value> {
    let mut units = Map::new();
    let mut seen = BTreeSet::new();
    for (hooks, suffix) in [(own, "-ig"), (of_cluster, "")] {
        for (index, hook) in hooks.iter().enumerate() {
            let roles = Vec::from_iter(items(&hook["roles"]).map(|role| super::role::role(text(role))));
            let unnamed = format!("kops-hook-{index}{suffix}");
            let name = hook["name"].as_str().unwrap_or(&unnamed);
            let is_for_this_role = roles.is_empty() || roles.contains(&Some(role));
            if !is_for_this_role || !seen.insert(name.to_owned()) {
                continue;
            }
            match unit(name, hook) {
                Ok((unit, text)) => _ = units.insert(unit, text.into()),
                Err(why) => lost.push(format!("the hook {name} ({why})")),
            }
        }
    }
    units
}

/// The unit's name and text.
fn unit(name: &str, hook: &Value) -> Result<(String, String), String> {
    if hook["disabled"] == true || hook["enabled"] == false {
        return Err("it turns a unit off: mask that in the image".into());
    }
    let unit = unit_name(name)?;
    if unit.parse::<UnitName>().is_err() || unit == KUBELET {
        return Err("no unit can have this name".into());
    }
    let (mut text, _) = unit_text(name, &mut Fields::new(String::new(), hook.clone()))?;
    // Every node reads `cluster.toml`, where kOps showed each node only its own hooks.
    if redact::secrets(&text) != text {
        return Err("it may hold a secret: use `agent cluster secret`".into());
    }
    // kOps starts every hook, and the agent only a unit that can be enabled.
    if !text.contains("[Install]") {
        text += "\n[Install]\nWantedBy=multi-user.target\n";
    }
    // kubelet then waits for it, as under kOps.
    if has_setting(&text, "Before", KUBELET) {
        text += &format!("\n[Install]\nWantedBy={KUBELET}\n");
    }
    Ok((unit, text))
}
