//! The Terraform module against moto, by the steps of the getting-started guide.

use super::{Guests, Suite, ensure_eq};
use crate::cloud::aws::{Call, Permission};
use crate::harness::process::{Run, command};
use crate::harness::setup::project;
use crate::lab::guest::Guest;
use crate::lab::terraform::{Account, Resource, ResourceChange, Root};
use crate::lab::{Lab, iam};
use agent_sim::cloud::{ACCOUNT, REGION};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeSet;
use std::fs;

pub const SUITE: Suite<Account> = Suite {
    name: "terraform",
    by_default: false,
    boot: Account::start,
    scenarios: &[
        ("module-is-applied-and-destroyed", there_and_back),
        ("users-of-the-example-move-over", moves_over),
    ],
};

impl Guests for Account {
    const ARE_A_CLUSTER: bool = true;
    fn all(&self) -> &[Guest] {
        &[]
    }
}

const STORE: &str = "s3://production-state/prod";
const LONGEST_ROOT: usize = 40;

/// What moto reports otherwise than it was given, by the kind of resource.
const MOTOS_DIFFERENCES: &[(&str, &str)] = &[
    // It makes up values for these, which the module leaves unset.
    ("aws_autoscaling_group", "capacity_reservation_specification"),
    ("aws_autoscaling_group", "instance_maintenance_policy"),
    ("aws_autoscaling_lifecycle_hook", "notification_target_arn"),
    ("aws_autoscaling_lifecycle_hook", "role_arn"),
    // It forgets the description of a rule whose source is a group.
    ("aws_vpc_security_group_ingress_rule", "description"),
];

fn copy<'a>(lab: &'a Lab, account: &'a Account, from: &str, to: &str) -> Result<Root<'a>> {
    let folder = lab.place.path(to);
    fs::create_dir_all(&folder)?;
    command("cp", "-rT").arg(project(from)).arg(&folder).text()?;
    Ok(Root { lab, account, folder })
}

fn write_input(root: &Root, store: &str) -> Result<()> {
    root.write(
        "cluster.toml.json",
        &root.agent(&format!("terraform-input --store {store}"))?,
    )
}

fn is_refused(result: Result<String>, words: &str) -> Result<()> {
    let error = result.err().with_context(|| format!("nothing said {words:?}"))?;
    ensure!(error.to_string().contains(words), "{error}");
    Ok(())
}

fn changes_of_ours(root: &Root) -> Result<Vec<String>> {
    let mut ours = Vec::new();
    for ResourceChange { address, change } in root.plan()? {
        let mut attributes = change.changed_attributes();
        attributes.retain(|attribute| {
            let mut known = MOTOS_DIFFERENCES.iter();
            !known.any(|(kind, name)| address.contains(&format!(".{kind}.")) && name == attribute)
        });
        if !attributes.is_empty() || change.actions != ["update"] {
            ours.push(format!("{address}: {:?} {attributes:?}", change.actions));
        }
    }
    Ok(ours)
}

fn there_and_back(lab: &Lab, account: &mut Account) -> Result<()> {
    copy(lab, account, "packaging/terraform", "packaging/terraform")?;
    let root = copy(lab, account, "examples/production", "examples/production")?;
    ensure!(root.read("main.tf")?.lines().count() <= LONGEST_ROOT);
    root.terraform("fmt -check -recursive ../..")?;
    let production = project("../shared/production.toml");
    if production.exists() {
        fs::copy(production, root.folder.join("cluster.toml"))?;
    } else {
        println!("       the outside production.toml is not beside the checkout, so this is the example's own config");
    }
    let ami = account.any_ami()?;
    root.write(
        "terraform.tfvars",
        &format!("ami = {ami:?}\nadmin_cidrs = [\"198.51.100.7/32\"]\n"),
    )?;
    write_input(&root, STORE)?;
    root.terraform("init")?;
    root.apply("")?;

    fill_the_store(&root)?;
    ensure_eq!(changes_of_ours(&root)?, [""; 0]);
    let resources = root.resources()?;
    println!("       it made {} resources", resources.len());
    opens_only_what_is_needed(&resources)?;
    add_ons_cannot_reach_etcd(lab, &resources)?;
    refuses_accidents(&root)?;

    is_refused(root.destroy("yes"), "Nothing was changed")?;
    root.destroy("delete everything")?;
    ensure_eq!(root.terraform("state list")?, "");
    ensure!(!account.list_buckets()?.contains("<Bucket>"), "a bucket is left");
    ensure!(
        !account.ec2("Action=DescribeVolumes")?.contains("k8s.io/etcd"),
        "a volume is left"
    );
    Ok(())
}

/// The load balancer's name goes into the config, and a stale input is refused.
fn fill_the_store(root: &Root) -> Result<()> {
    let endpoint = root.terraform("output -raw api_endpoint")?;
    let config = root.read("cluster.toml")?;
    let line = config.lines().find(|line| line.starts_with("api_endpoint"));
    let config = config.replace(line.context("no endpoint")?, &format!("api_endpoint = {endpoint:?}"));
    root.write("cluster.toml", &config)?;
    is_refused(root.terraform("plan -refresh=false"), "agent terraform-input")?;
    write_input(root, STORE)?;
    root.agent(&format!("cluster init --store {STORE}"))?;
    root.agent(&format!("cluster oidc --out oidc --store {STORE}"))
        .map(drop)
}

fn of_kind<'a>(resources: &'a [Resource], kind: &'a str) -> impl Iterator<Item = &'a Resource> {
    resources.iter().filter(move |resource| resource.kind == kind)
}

fn opens_only_what_is_needed(resources: &[Resource]) -> Result<()> {
    let group = |role: &str| {
        let found = of_kind(resources, "aws_security_group").find(|group| group.index == role);
        found.map(|group| &group.values["id"]).context("a role has no group")
    };
    let (control_plane, worker) = (group("control-plane")?, group("worker")?);
    let mut ports_from_workers = BTreeSet::new();
    for rule in of_kind(resources, "aws_vpc_security_group_ingress_rule") {
        let rule = &rule.values;
        ensure!(rule["cidr_ipv4"] != "0.0.0.0/0");
        if rule["security_group_id"] == *control_plane && rule["referenced_security_group_id"] == *worker {
            ports_from_workers.insert(format!(
                "{}/{}",
                rule["to_port"],
                rule["ip_protocol"].as_str().unwrap_or_default()
            ));
        }
    }
    let needed = [
        "-1/icmp",
        "10250/tcp",
        "4240/tcp",
        "4244/tcp",
        "51871/udp",
        "6443/tcp",
        "8472/udp",
    ];
    ensure_eq!(Vec::from_iter(ports_from_workers), needed);
    for template in of_kind(resources, "aws_launch_template") {
        ensure_eq!(
            template.values["network_interfaces"][0]["associate_public_ip_address"],
            "false"
        );
    }
    let targets = of_kind(resources, "aws_lb_target_group")
        .next()
        .context("no target group")?;
    ensure_eq!(targets.values["preserve_client_ip"], "false");
    ensure_eq!(
        of_kind(resources, "aws_autoscaling_lifecycle_hook").count(),
        2 * (3 + 2)
    );
    ensure_eq!(of_kind(resources, "aws_iam_openid_connect_provider").count(), 1);
    Ok(())
}

fn add_ons_cannot_reach_etcd(lab: &Lab, resources: &[Resource]) -> Result<()> {
    const OF_THE_CLUSTER: &str = "aws:ResourceTag/kubernetes.io/cluster/prod.example.internal";
    let may = |add_on: &str, action: &str, tag: &str| {
        let policy = of_kind(resources, "aws_iam_policy").find(|policy| policy.index == add_on);
        let permission = Permission {
            action: action.into(),
            resource: format!("arn:aws:ec2:{REGION}:{ACCOUNT}:volume/vol-1"),
            context: [OF_THE_CLUSTER, tag]
                .map(|key| (key.into(), vec!["true".into()]))
                .into(),
        };
        let call = Call {
            instance: add_on.into(),
            is_the_agents: false,
            policy: policy
                .and_then(|policy| policy.values["policy"].as_str())
                .context("no policy")?
                .into(),
            needs: vec![permission],
        };
        anyhow::Ok(iam::denied(lab, &[call])?.is_empty())
    };
    for action in ["ec2:DetachVolume", "ec2:DeleteVolume", "ec2:CreateSnapshot"] {
        ensure!(
            may("ebs-csi", action, "aws:ResourceTag/ebs.csi.aws.com/cluster")?,
            "{action}"
        );
        for add_on in ["ebs-csi", "cloud-controller"] {
            ensure!(
                !may(add_on, action, "aws:ResourceTag/k8s.io/etcd/main")?,
                "{add_on} may {action}"
            );
        }
    }
    Ok(())
}

fn refuses_accidents(root: &Root) -> Result<()> {
    const REFUSAL: &str = "lifecycle.prevent_destroy";
    is_refused(root.terraform("plan -refresh=false -destroy"), REFUSAL)?;
    is_refused(
        root.terraform("plan -refresh=false -var deletion_protection=false"),
        REFUSAL,
    )?;
    let main = root.read("main.tf")?;
    root.write("main.tf", &main.replace("public_api", "# public_api"))?;
    is_refused(root.terraform("plan -refresh=false"), REFUSAL).context("a private load balancer")?;
    root.write("main.tf", &main)?;
    let config = root.read("cluster.toml")?;
    for (from, to) in [
        (r#"["a", "b", "c"]"#, r#"["a"]"#),
        ("groups.control-plane", "groups.masters"),
        ("prod.example.internal", "new.example.internal"),
    ] {
        root.write("cluster.toml", &config.replace(from, to))?;
        write_input(root, STORE)?;
        is_refused(root.terraform("plan -refresh=false"), REFUSAL).context(to)?;
    }
    root.write("cluster.toml", &config)?;
    write_input(root, STORE)
}

/// The example of the first release is applied, and then changed as docs/terraform.md says.
fn moves_over(lab: &Lab, account: &mut Account) -> Result<()> {
    let root = copy(lab, account, "tests/stored/format-1/terraform", "released")?;
    for group in ["control-plane", "nodes"] {
        let policy = fs::read_to_string(project(&format!("tests/stored/format-1/policies/{group}.json")))?;
        root.write(&format!("{group}.policy.json"), &policy)?;
    }
    let ami = account.any_ami()?;
    root.write(
        "terraform.tfvars",
        &format!("region = {REGION:?}\nami = {ami:?}\nbucket = \"released-state\"\n"),
    )?;
    root.terraform("init")?;
    root.apply("")?;

    copy(lab, account, "packaging/terraform", "released/bootstrap-agent")?;
    root.write("cluster.tf", &root.read("bootstrap-agent/from-the-example/cluster.tf")?)?;
    for file in ["instances.tf", "store.tf", "volumes.tf"] {
        fs::remove_file(root.folder.join(file))?;
    }
    let main = root.read("main.tf")?;
    let (before_the_output, _) = main.split_once("output \"store\"").context("no output")?;
    root.write("main.tf", before_the_output)?;
    write_input(&root, "s3://released-state")?;
    root.terraform("init")?;

    let plan = root.plan()?;
    let addresses = |action: &str| {
        let affected = plan
            .iter()
            .filter(|resource| resource.change.actions.iter().any(|planned| planned == action));
        Vec::from_iter(affected.map(|resource| resource.address.as_str()))
    };
    ensure_eq!(addresses("delete"), [""; 0]);
    for address in addresses("create") {
        let is_a_twin = ["aws_ebs_volume", "aws_s3_bucket", "aws_autoscaling_group"]
            .iter()
            .any(|kind| address.contains(kind));
        ensure!(!is_a_twin, "it would make {address} again");
    }
    // It is not applied, since moto has made the example's private zone a public one, and refuses to correct that.
    Ok(())
}
