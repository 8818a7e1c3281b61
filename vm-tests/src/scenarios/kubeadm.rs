//! `agent doctor` on a node that plain `kubeadm join` made, and that the daemon never touched.

use super::Suite;
use crate::harness::addresses::GATEWAY;
use crate::harness::process::{Run, eventually};
use crate::harness::setup::containers::PAUSE_IMAGE;
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_model::finding::Code;
use agent_sim::example;
use anyhow::{Result, ensure};
use serde_json::Value;

pub const SUITE: Suite = Suite {
    name: "kubeadm",
    by_default: false,
    boot,
    scenarios: &[
        ("doctor-finds-a-masked-kubelet", masked_kubelet),
        ("doctor-leads-with-kubelets-error", kubelet_exits),
        ("doctor-finds-no-cni-config", missing_cni),
        ("doctor-finds-an-expired-certificate", expired_certificate),
        ("doctor-ends-when-everything-hangs", everything_hangs),
    ],
};

pub const CONFLIST: &str = r#"{"cniVersion": "1.0.0", "name": "mine", "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "100.96.0.0/24"}}]}"#;

/// What kubeadm's packages and its installation guide do.
pub fn preparation() -> String {
    format!(
        r#"
modprobe br_netfilter; sysctl -q net.ipv4.ip_forward=1
containerd config default > /etc/containerd/config.toml
sed -i 's/SystemdCgroup = false/SystemdCgroup = true/; s|registry.k8s.io/pause:[0-9.]*|{PAUSE_IMAGE}|' /etc/containerd/config.toml
cat > /usr/lib/systemd/system/kubelet.service <<'END'
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
  --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS
Restart=always
[Install]
WantedBy=multi-user.target
END
mkdir -p /etc/cni/net.d; echo '{CONFLIST}' > /etc/cni/net.d/10-mine.conflist
systemctl enable kubelet; systemctl restart containerd"#
    )
}

pub fn join_command(token: &str, endpoint: &str) -> String {
    let options = "--discovery-token-unsafe-skip-ca-verification --ignore-preflight-errors=SystemVerification";
    format!("kubeadm join {options} --token {token} {endpoint}")
}

pub fn join_script(token: &str, endpoint: &str) -> String {
    format!("{}\n{}", preparation(), join_command(token, endpoint))
}

pub fn join(lab: &Lab, token: &str, endpoint: &str) -> Result<Guest> {
    let guest = Guest::launch(lab, Launch::default())?;
    eventually(PATIENCE, "cloud-init", || guest.sh("systemctl is-active cloud-final"))?;
    guest.sh(&join_script(token, endpoint)).map(|_| guest)
}

fn boot(lab: &Lab) -> Result<Guest> {
    let guest = join(lab, example::TOKEN, &format!("{GATEWAY}:6443"))?;
    is_healthy(&guest)?;
    Ok(guest)
}

fn report(guest: &Guest) -> Result<Value> {
    Ok(serde_json::from_str(&guest.sh("agent doctor --json || true")?)?)
}

fn is_healthy(guest: &Guest) -> Result<()> {
    eventually(PATIENCE, "a clean report", || {
        let report = guest.sh("agent doctor")?;
        ensure!(
            report.contains("Findings: 0. Checks that could not run: 0."),
            "{report}"
        );
        Ok(())
    })?;
    guest.sh("not test -e /var/lib/bootstrap-agent").map(drop)
}

/// Breaks the node, expects the finding, and mends it again.
fn finds(guest: &Guest, spoil: &str, code: Code, evidence: &str, repair: &str) -> Result<()> {
    guest.sh(spoil)?;
    let report = report(guest)?;
    let mut findings = report["findings"].as_array().into_iter().flatten();
    ensure!(
        findings.any(|it| it["code"] == code.id() && it.to_string().contains(evidence)),
        "no {}: {report:#}",
        code.id()
    );
    guest.sh("not agent doctor")?;
    guest.sh(repair)?;
    is_healthy(guest)
}

fn masked_kubelet(_: &Lab, guest: &mut Guest) -> Result<()> {
    let repair = "systemctl unmask kubelet; systemctl start kubelet";
    finds(
        guest,
        "systemctl mask --now kubelet",
        Code::UnitMasked,
        "systemctl unmask kubelet.service",
        repair,
    )
}

/// kubeadm leaves the runtime's socket empty in kubelet's config, and that must not be blamed on containerd.
fn kubelet_exits(_: &Lab, guest: &mut Guest) -> Result<()> {
    guest.sh(r#"cd /var/lib/kubelet; cp config.yaml kubeadm-flags.env /tmp
                sed -i '/^containerRuntimeEndpoint:/d' config.yaml; echo 'containerRuntimeEndpoint: ""' >> config.yaml
                echo 'KUBELET_KUBEADM_ARGS="--no-such-flag"' > kubeadm-flags.env; systemctl restart kubelet"#)?;
    eventually(PATIENCE, "kubelet's own error, first", || {
        let report = report(guest)?;
        ensure!(
            report["findings"][0]
                .to_string()
                .contains("unknown flag: --no-such-flag"),
            "{report:#}"
        );
        let mut checks = report["checks"].as_array().into_iter().flatten();
        ensure!(
            checks.any(|check| check["name"] == "runtime" && check["result"] == "fine"),
            "{report:#}"
        );
        Ok(())
    })?;
    guest.sh("cp /tmp/config.yaml /tmp/kubeadm-flags.env /var/lib/kubelet; systemctl reset-failed; systemctl restart kubelet")?;
    is_healthy(guest)
}

fn missing_cni(_: &Lab, guest: &mut Guest) -> Result<()> {
    let repair = "cp /tmp/10-mine.conflist /etc/cni/net.d";
    finds(
        guest,
        "mv /etc/cni/net.d/10-mine.conflist /tmp",
        Code::CniConfigMissing,
        "/etc/cni/net.d",
        repair,
    )
}

/// The cluster's own CA signs kubelet's own certificate again, for a time in the past.
fn expired_certificate(lab: &Lab, guest: &mut Guest) -> Result<()> {
    const CURRENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
    let sign = "openssl x509 -CA /run/pki/ca.crt -CAkey /run/pki/ca.key -not_before 20200101000000Z -not_after 20210101000000Z";
    let expired = lab.place.tool(sign).text_from(&guest.sh(&format!("cat {CURRENT}"))?)?;
    let spoil = format!("cp {CURRENT} /tmp/good.pem; (echo '{expired}'; openssl pkey -in /tmp/good.pem) > {CURRENT}");
    finds(
        guest,
        &spoil,
        Code::CertificateExpired,
        "expired at 2021-01-01",
        &format!("cat /tmp/good.pem > {CURRENT}"),
    )
}

/// The deadline itself is asserted in simulated time. Here the real clients must give up, and claim nothing.
fn everything_hangs(_: &Lab, guest: &mut Guest) -> Result<()> {
    const RULE: &str = "OUTPUT -m multiport -p tcp --dports 80,4566,6443,10248 -j DROP";
    guest.sh(&format!("iptables -I {RULE}; pkill -STOP -x containerd"))?;
    let (started, report) = (std::time::Instant::now(), report(guest)?);
    println!(
        "       with every endpoint silent, doctor ended after {:.1?}",
        started.elapsed()
    );
    for check in report["checks"].as_array().into_iter().flatten() {
        let is_remote = [
            "metadata",
            "clock",
            "ec2 endpoint",
            "runtime",
            "kubelet",
            "api server",
            "node",
        ]
        .iter()
        .any(|it| check["name"] == *it);
        ensure!(!is_remote || check["result"] != "fine", "{check}");
    }
    ensure!(
        report["findings"][0]["code"] == Code::MetadataUnreachable.id(),
        "{report:#}"
    );
    guest.sh(&format!("iptables -D {RULE}; pkill -CONT -x containerd"))?;
    is_healthy(guest)
}
