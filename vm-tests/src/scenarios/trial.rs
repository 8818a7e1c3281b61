//! `cargo lab aws-trial`, as far as it goes without AWS: its resources against moto, and its exercises against guests.

use super::cluster::SLOW_MACHINES;
use super::{Suite, ensure_eq};
use crate::harness::addresses::RESOLVER;
use crate::harness::process::{Run, command};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch};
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

/// It makes an image with the tag that it is given, as Packer would, and runs nothing in it.
const PACKER: &str = r#"#!/bin/sh -e
[ "$1" = build ] || exit 0
tag=$(grep -o 'kubernetes.io/cluster/[^"]*' packer.json)
ec2() { aws --output text ec2 "$@"; }
instance=$(ec2 run-instances --image-id "$BASE_AMI" --query 'Instances[0].InstanceId')
ami=$(ec2 create-image --instance-id "$instance" --name trial --query ImageId)
ec2 create-tags --resources "$ami" --tags "Key=$tag,Value=owned"
ec2 terminate-instances --instance-ids "$instance"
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
    let anothers = aws(&format!(
        "ec2 create-volume --size 1 --availability-zone {REGION}a --query VolumeId"
    ))?;
    let inventory = || {
        let listings = [
            "ec2 describe-images --owners self --query Images[].ImageId",
            "ec2 describe-volumes --filters Name=tag-key,Values=k8s.io/etcd/main --query Volumes[].VolumeId",
            "ec2 describe-snapshots --filters Name=tag-key,Values=k8s.io/etcd/main --query Snapshots[].SnapshotId",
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
    ensure_eq!(inventory()?, before);
    aws(&format!("ec2 describe-volumes --volume-ids {anothers}")).map(drop)
}

fn launch(lab: &Lab, group: &str) -> Result<Guest> {
    Guest::launch(lab, Launch::from_image(group, 'a').without_cloud_init())
}

fn boot(lab: &Lab) -> Result<Vec<Guest>> {
    let config = example::with_one_member().replace("[etcd.events]\nmembers = [\"a\"]", "") + SLOW_MACHINES;
    fs::write(lab.place.path("cluster.toml"), &config)?;
    let mut cloud = lab.cloud.lock();
    cloud.empty_store(&config);
    for member in ['a', 'b', 'c'] {
        cloud.destroy_volume("events", member);
    }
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
    exercises.arg(cache.agent()).args([example::STORE, REGION, ".", "20m"]);
    lab.scaling_during(exercises, (guests, &|group| launch(lab, group)), |_| Ok(()))?;
    let report = fs::read_to_string(lab.place.path("report.md"))?;
    ensure_eq!(report.matches(": passed in ").count(), 4);
    Ok(())
}
