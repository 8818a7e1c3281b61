//! kOps' roles, by our names.

pub fn role(of_kops: &str) -> Option<&'static str> {
    match of_kops.to_lowercase().as_str() {
        "master" | "controlplane" | "control-plane" => Some("control-plane"),
        "etcd" => Some("etcd"),
        "node" => Some("worker"),
        _ => None,
    }
}
