//! `cargo lab aws-trial`, as far as it goes without AWS: its resources against moto, and its exercises against guests.

use super::cluster::{SLOW_MACHINES, launch};
use super::{Suite, ensure_eq};
use crate::harness::addresses::RESOLVER;
use crate::harness::process::{Run, command};
use crate::lab::Lab;
use crate::lab::guest::Guest;
use crate::lab::terraform::Account;
use agent_sim::cloud::REGION;
use agent_sim::example;
use anyhow::{Context, Result, ensure};
use std::fs;
use std::process::Command;

pub const AGAINST_MOTO: Suite<Account> = Suite {
    name: "trial-resources",
    by_default: false,
    boot: Account::start,
    scenarios: &[("failed-trial-deletes-everything", deletes_everything)],
};

pub const AGAINST_GUESTS: Suite<Vec<Guest>> = Suite {
    name: "trial-exercises",
    by_default: false,
    boot,
    scenarios: &[("trials-exercises-pass", |lab, guests| exercises(lab, guests))],
};

/// Gives the command the programs that a user would have installed.
fn with_tools(lab: &Lab, mut command: Command) -> Result<Command> {
    let cache = lab.place.cache;
    let directories = [
        lab.place.path("bin"),
        cache.terraform().join("bin"),
        cache.aws_cli().with_file_name(""),
        cache.kubernetes("kubectl").with_file_name(""),
        "/usr/bin".into(),
    ];
    command.env("PATH", std::env::join_paths(directories)?);
    command
        .env("HOME", &lab.place.directory)
        .current_dir(&lab.place.directory);
    Ok(command)
}

/// It makes an image with the tag that it is given, as Packer would, and runs nothing in it. It leaves its instance behind,
/// and a volume such as a restore makes.
const PACKER: &str = r#"#!/bin/sh -e
[ "$1" = build ] || exit 0
tag=$(grep -o 'kubernetes.io/cluster/[^"]*' packer.json)
ec2() { aws --output text ec2 "$@"; }
instance=$(ec2 run-instances --image-id "$BASE_AMI" --query 'Instances[0].InstanceId')
ami=$(ec2 create-image --instance-id "$instance" --name trial --query ImageId)
snapshot=$(ec2 describe-images --image-ids "$ami" --query 'Images[0].BlockDeviceMappings[0].Ebs.SnapshotId')
volume=$(ec2 create-volume --size 1 --availability-zone "$AWS_REGION"a --query VolumeId)
ec2 create-tags --resources "$instance" "$ami" "$snapshot" "$volume" --tags "Key=$tag,Value=owned"
echo "1767225600,amazon-ebs.node,artifact,0,id,$AWS_REGION:$ami"
"#;

/// moto starts no instance, so the cluster never comes up.
fn deletes_everything(lab: &Lab, account: &mut Account) -> Result<()> {
    let cache = lab.place.cache;
    fs::create_dir(lab.place.path("bin"))?;
    command("install", "/dev/stdin")
        .arg(lab.place.path("bin/packer"))
        .text_from(PACKER)?;
    let aws = |words: &str| {
        with_tools(
            lab,
            account.command(&cache.aws_cli(), &format!("--output text {words}")),
        )?
        .text()
    };
    let trial = |answer: &str| {
        let options = "aws-trial --address 198.51.100.7 --wait 5s --agent";
        let mut trial = with_tools(lab, account.command(&cache.lab_program, options))?;
        trial.arg(cache.agent()).env("BASE_AMI", account.any_ami()?);
        trial.env("TF_CLI_ARGS_apply", "-parallelism=30");
        trial.env("TF_CLI_ARGS_destroy", "-parallelism=30");
        trial.text_from(answer).err().context("the trial passed")
    };
    // Another trial's, of every kind that is deleted by its tag.
    fs::write(
        lab.place.path("packer.json"),
        "kubernetes.io/cluster/agent-trial-0.internal",
    )?;
    let mut packer = with_tools(lab, account.command(&lab.place.path("bin/packer"), "build"))?;
    packer.env("BASE_AMI", account.any_ami()?).text()?;
    let inventory = || {
        let listings = [
            "ec2 describe-images --owners self --query Images[].ImageId",
            "ec2 describe-volumes --filters Name=tag-key,Values=kubernetes.io/cluster/* --query Volumes[].VolumeId",
            "ec2 describe-snapshots --filters Name=tag-key,Values=kubernetes.io/cluster/* --query Snapshots[].SnapshotId",
            "ec2 describe-instances --filters Name=instance-state-name,Values=running --query Reservations[].Instances[].InstanceId",
            "ec2 describe-addresses --query Addresses[].PublicIp",
            "ec2 describe-vpcs --filters Name=tag-key,Values=Name --query Vpcs[].VpcId",
            "elbv2 describe-load-balancers --query LoadBalancers[].DNSName",
            "autoscaling describe-auto-scaling-groups --query AutoScalingGroups[].AutoScalingGroupName",
            "route53 list-hosted-zones --query HostedZones[].Name",
            "iam list-roles --query Roles[].RoleName",
            "s3api list-buckets --query Buckets[].Name",
        ];
        listings.into_iter().map(aws).collect::<Result<Vec<_>>>()
    };
    let before = inventory()?;
    ensure!(before[..4].iter().all(|ids| !ids.is_empty()), "{before:?}");

    ensure!(trial("no\n")?.to_string().contains("nothing was made"));
    let failure = trial("yes\n")?;
    let found = command("find", ". -name report.md")
        .current_dir(&lab.place.directory)
        .text()?;
    let report = fs::read_to_string(lab.place.path(&found)).with_context(|| failure.to_string())?;
    for words in [
        "Bake an image: passed",
        "Apply the Terraform module: passed",
        "Bring up the cluster: FAILED",
        "## agent cluster status",
        "Delete everything: passed",
    ] {
        ensure!(report.contains(words), "the report lacks {words:?}:\n{report}");
    }
    let (failed_step, _) = report.split_once("## agent cluster status").unwrap_or_default();
    ensure!(
        failed_step.contains("is not healthy"),
        "it failed for another reason:\n{report}"
    );
    ensure_eq!(inventory()?, before);

    let again = format!("aws-trial --clean-up {}", found.trim_end_matches("report.md"));
    with_tools(lab, account.command(&cache.lab_program, &again))?.text()?;
    ensure_eq!(inventory()?, before);
    Ok(())
}

fn boot(lab: &Lab) -> Result<Vec<Guest>> {
    let config = example::with_one_volume() + SLOW_MACHINES;
    fs::write(lab.place.path("cluster.toml"), &config)?;
    let mut cloud = lab.cloud.lock();
    cloud.empty_store(&config);
    cloud.destroy_events_volumes();
    drop(cloud);
    // The API's name stands in for a load balancer, so kubectl must be able to look it up.
    fs::write(lab.place.path("resolv.conf"), format!("nameserver {RESOLVER}\n"))?;
    command("mount", "--bind")
        .arg(lab.place.path("resolv.conf"))
        .arg("/etc/resolv.conf")
        .text()?;
    ["control-plane", "nodes"]
        .iter()
        .map(|group| launch(lab, group))
        .collect()
}

fn exercises(lab: &Lab, guests: &mut [Guest]) -> Result<()> {
    let cache = lab.place.cache;
    let mut exercises = with_tools(lab, lab.as_the_operator(&cache.lab_program, "exercise"))?;
    exercises
        .arg(cache.agent())
        .args([example::STORE, REGION, ".", "20m", "2"]);
    lab.scaling_during(exercises, (guests, &|group| launch(lab, group)), |_| Ok(()))?;
    let report = fs::read_to_string(lab.place.path("report.md"))?;
    ensure_eq!(report.matches(": passed in ").count(), 4);
    Ok(())
}
