//! Why the VPC CNI gives a node no network. Its pod only ever says that it is waiting: the cause is in ipamd's log.

use agent_model::finding::{Code, Finding};
use agent_ports::Ports;
use serde_json::Value;
use std::time::Duration;

const IPAMD_LOG: &str = "/var/log/aws-routed-eni/ipamd.log";
/// ipamd tries again every few seconds while it runs, and kubelet restarts it within five minutes.
const RECENT: Duration = Duration::from_secs(330);

fn denied(message: &str, ipv6: bool) -> Finding {
    let named = message
        .split_once("not authorized to perform: ")
        .and_then(|(_, rest)| rest.split_whitespace().next());
    let called = || {
        let (_, rest) = message.split_once("operation error EC2: ")?;
        let operation = rest.split(',').next()?;
        Some(format!("ec2:{operation}"))
    };
    let action = named.map(String::from).or_else(called);
    let summary = format!("the VPC CNI may not call {}", action.as_deref().unwrap_or("EC2"));
    let fix = if ipv6 {
        "AmazonEKS_CNI_Policy is for IPv4 only. Allow ec2:AssignIpv6Addresses, ec2:DescribeInstances, ec2:DescribeTags, \
             ec2:DescribeNetworkInterfaces, ec2:DescribeInstanceTypes and ec2:CreateTags, for the node's role or aws-node's."
    } else {
        "Attach the policy AmazonEKS_CNI_Policy to the node's role, or to the role of the service account aws-node."
    };
    Finding::new(Code::VpcCniDenied, summary)
        .with("IP family", if ipv6 { "IPv6" } else { "IPv4" })
        .with_some("action", action)
        .fixed_by(fix)
}

fn meaning(message: &str, ipv6: bool) -> Option<Finding> {
    let says = |cues: &[&str]| cues.iter().any(|cue| message.contains(cue));
    let finding = if says(&["UnauthorizedOperation", "not authorized to perform"]) {
        denied(message, ipv6)
    } else if says(&["InsufficientFreeAddressesInSubnet", "InsufficientCidrBlocks"]) {
        Finding::new(Code::SubnetFull, "the subnet has no addresses left for pods")
    } else {
        return None;
    };
    Some(finding.with("ipamd says", message))
}

/// What ipamd has lately complained of.
pub async fn complaint(ports: &Ports, ipv6: bool) -> Option<Finding> {
    let log = ports.files.tail(IPAMD_LOG).await.ok()?;
    let now = ports.host.now();
    let entries = log
        .lines()
        .rev()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let is_recent = |entry: &Value| {
        let time = entry["ts"]
            .as_str()
            .and_then(|time| humantime::parse_rfc3339_weak(time).ok());
        time.is_some_and(|time| now.duration_since(time).unwrap_or_default() < RECENT)
    };
    entries
        .take_while(is_recent)
        .find_map(|entry| meaning(entry["msg"].as_str()?, ipv6))
}

/// The cause of what is wrong with a network add-on's pod, as far as it is one that is usual on EKS.
pub fn cause(finding: Finding, complaint: Option<Finding>, ipv6: bool) -> Finding {
    let evidence = |name| {
        let entry = finding.evidence().iter().find(|(key, _)| *key == name);
        entry.map_or("", |(_, value)| value)
    };
    let registry = evidence("image").split('/').next().unwrap_or_default().to_owned();
    match finding.code() {
        Code::CniPodMissing => finding.restated(
            Code::VpcCniAbsent,
            "neither the VPC CNI nor any other add-on has a pod here",
        ),
        Code::CniPodImage if registry.contains(".dkr.ecr") || registry.contains(".dkr-ecr") => {
            let is_refusal = ["no basic auth", "401", "403", "denied"]
                .iter()
                .any(|cue| evidence("error").contains(cue));
            if is_refusal {
                let summary = format!("{registry} refuses this node the network pod's image");
                let fix = "Attach AmazonEC2ContainerRegistryPullOnly to the node's role, and put ecr-credential-provider in the image.";
                finding.restated(Code::EcrUnreachable, summary).fixed_by(fix)
            } else {
                let summary = format!("the network pod's image cannot be had from {registry}");
                finding.restated(Code::EcrUnreachable, summary)
            }
        }
        Code::CniPodFailing => complaint
            .or_else(|| meaning(evidence("last error"), ipv6))
            .unwrap_or(finding),
        _ => finding,
    }
}
