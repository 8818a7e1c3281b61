//! Which of a Node's labels kubelet may set.

/// kubelet exits at start if it is given any other label under `kubernetes.io` or `k8s.io`.
pub fn may_be_set_by_kubelet(label: &str) -> bool {
    const ALLOWED: &[&str] = &[
        "kubernetes.io/hostname",
        "kubernetes.io/os",
        "kubernetes.io/arch",
        "topology.kubernetes.io/zone",
        "topology.kubernetes.io/region",
        "beta.kubernetes.io/os",
        "beta.kubernetes.io/arch",
        "beta.kubernetes.io/instance-type",
        "failure-domain.beta.kubernetes.io/zone",
        "failure-domain.beta.kubernetes.io/region",
    ];
    let Some((domain, _)) = label.split_once('/') else {
        return true;
    };
    let under = |parent: &str| domain == parent || domain.ends_with(&format!(".{parent}"));
    let reserved = under("kubernetes.io") || under("k8s.io");
    !reserved || under("kubelet.kubernetes.io") || under("node.kubernetes.io") || ALLOWED.contains(&label)
}
