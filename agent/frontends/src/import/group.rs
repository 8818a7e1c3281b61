//! From a kOps InstanceGroup to a group.

use crate::fields::{Fields, scalar};
use crate::native;
use agent_model::values::{LabelKey, LabelValue, SysctlKey, Taint};
use serde_json::{Map, Value, json};

/// What the Cluster gives to each of its groups.
pub struct Inherited {
    pub kubelet: Vec<(String, Value)>,
    pub control_plane_kubelet: Vec<(String, Value)>,
    pub sysctls: Vec<Value>,
    pub hooks: Vec<Value>,
}

/// `None` for a kind of group that is no node of ours. `lost` collects what is not carried over.
pub fn convert(group: &mut Fields, inherited: &Inherited, lost: &mut Vec<String>) -> Option<Value> {
    let role = super::role::role(&group.take_text("role")?)?;
    let base = if role == "control-plane" {
        &inherited.control_plane_kubelet[..]
    } else {
        &[]
    };
    let instances = [group.take("minSize"), group.take("maxSize")]
        .iter()
        .flatten()
        .filter_map(Value::as_u64)
        .max();

    // kops-controller adds these to every Node, and pods select by them.
    let mut labels = Map::new();
    if role != "etcd" && group.name.parse::<LabelValue>().is_ok() {
        labels.insert("kops.k8s.io/instancegroup".into(), json!(group.name));
    }
    if role == "worker" {
        labels.insert("node-role.kubernetes.io/node".into(), json!(""));
    }
    for (key, value) in group.take_map("nodeLabels") {
        let is_usable = key.parse::<LabelKey>().is_ok() && key != agent_clients::kube::ROLE_LABEL;
        match scalar(&value)
            .or(value.is_null().then(String::new))
            .map(|text| text.parse::<LabelValue>())
        {
            Some(Ok(value)) if is_usable => _ = labels.insert(key, json!(value)),
            None => lost.push(format!("the label {key}, whose value needs quotes")),
            _ => lost.push(format!("the label {key} (it cannot be set)")),
        }
    }
    let mut taints = Vec::new();
    for taint in group.take_list("taints").iter().filter_map(scalar) {
        match Taint::try_from(taint.clone()) {
            Ok(_) => taints.push(taint),
            Err(_) => lost.push(format!("the taint {taint}")),
        }
    }
    let mut sysctls = Map::new();
    for line in inherited
        .sysctls
        .iter()
        .chain(&group.take_list("sysctlParameters"))
        .filter_map(scalar)
    {
        match line.split_once('=').filter(|(key, _)| key.parse::<SysctlKey>().is_ok()) {
            Some((key, value)) => _ = sysctls.insert(key.trim().into(), json!(value.trim())),
            None => lost.push(format!("the sysctl {line}")),
        }
    }
    let mut kubelet = Map::new();
    for (key, value) in inherited.kubelet.iter().chain(base).chain(&group.take_map("kubelet")) {
        match kubelet_field(key, value) {
            Some(field) => kubelet.extend(field),
            None if lost.contains(&format!("kubelet.{key}")) => {}
            None => lost.push(format!("kubelet.{key}")),
        }
    }
    let units = super::hooks::units(role, &group.take_list("hooks"), &inherited.hooks, lost);
    Some(json!({
        "role": role, "instances": instances, "labels": labels, "taints": taints, "sysctls": sysctls,
        "kubelet": kubelet, "units": units,
    }))
}

/// `None` if it cannot be carried over, and `Some(None)` if the agent's default does the same.
fn kubelet_field(key: &str, value: &Value) -> Option<Option<(String, Value)>> {
    let pairs = |separator: char| {
        let pair = |item: &str| {
            item.split_once(separator)
                .map(|(signal, amount)| (signal.trim().to_owned(), json!(amount.trim())))
        };
        value
            .as_str()?
            .split(',')
            .map(pair)
            .collect::<Option<Map<_, _>>>()
            .map(Value::Object)
    };
    let each = |convert: fn(String) -> Value| {
        let entry = |(key, value): (&String, &Value)| {
            Some((
                key.clone(),
                convert(scalar(value).or(value.as_f64().map(|number| number.to_string()))?),
            ))
        };
        value
            .as_object()?
            .iter()
            .map(entry)
            .collect::<Option<Map<_, _>>>()
            .map(Value::Object)
    };
    let value = match key {
        "anonymousAuth" if *value == false => return Some(None),
        "clusterDNS" => json!([value.as_str()?]),
        "evictionHard" | "evictionSoft" => pairs('<')?,
        "evictionSoftGracePeriod" | "evictionMinimumReclaim" => pairs('=')?,
        "featureGates" => each(|text| json!(text == "true"))?,
        "kubeReserved" | "systemReserved" => each(Value::String)?,
        "registerNode" | "providerID" => return None,
        _ => value.clone(),
    };
    native::is_kubelet_field(key, &toml::Value::try_from(&value).ok()?).then(|| Some((key.into(), value)))
}
