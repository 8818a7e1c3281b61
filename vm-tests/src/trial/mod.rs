//! `cargo lab aws-trial`: a throwaway cluster in a real AWS account, from the image to its deletion, and a report of it.

mod account;
mod exercises;
mod infrastructure;
mod interrupt;
mod report;

use crate::harness::process::{Run, command, is_installed};
use crate::harness::setup::{self, Cache};
pub use exercises::Cluster;

use account::Account;
use anyhow::{Context, Result, ensure};
use infrastructure::Infrastructure;
use report::Report;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

/// Three control planes, and the two workers that the module gives a group.
const NODES: usize = 5;
/// The prices are those of us-east-1, on demand.
const COST: &str = "\
It makes a VPC with three NAT gateways, a load balancer, five m6i.large instances, EBS volumes, a bucket, a private hosted
zone, IAM roles and an AMI, and deletes them at the end, also after a failure or Ctrl-C. That takes about 90 minutes, at
about $0.75 an hour: expect under $2. The account needs a quota of 16 on-demand vCPUs, and room for a VPC and 3 Elastic IPs.
Your credentials must be an administrator's, and last for two hours.";

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to make the cluster
    #[arg(long, env = "AWS_REGION")]
    region: String,
    /// Use this AMI, and bake none. It is not deleted
    #[arg(long)]
    ami: Option<String>,
    /// A public subnet to bake in, if the region has no default VPC
    #[arg(long, conflicts_with = "ami")]
    subnet: Option<String>,
    /// Your public IPv4 address, the only one that may reach the API [default: ask checkip.amazonaws.com]
    #[arg(long)]
    address: Option<Ipv4Addr>,
    /// Use this build of the agent [default: build the release]
    #[arg(long, value_name = "FILE")]
    agent: Option<PathBuf>,
    /// How long the cluster may take to become healthy, at its start and after each exercise
    #[arg(long, value_name = "DURATION", default_value = "20m")]
    wait: humantime::Duration,
    /// Only delete what the trial in this folder has left
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["ami", "address", "agent"])]
    clean_up: Option<PathBuf>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

pub fn run(cache: &Cache, arguments: &Arguments) -> Result<()> {
    let bakes = arguments.ami.is_none() && arguments.clean_up.is_none();
    for program in ["aws", "terraform", "kubectl"]
        .into_iter()
        .chain(bakes.then_some("packer"))
    {
        ensure!(is_installed(program), "the trial needs `{program}` on the path");
    }
    let account = Account::open(&arguments.region)?;
    if let Some(folder) = &arguments.clean_up {
        return Infrastructure::in_folder(&account, folder)?.delete();
    }
    println!(
        "This runs in the AWS account {}, in {}.\n{COST}",
        account.id, account.region
    );
    ensure!(arguments.yes || is_confirmed()?, "nothing was made");

    let address = arguments.address.map_or_else(public_address, Ok)?;
    let agent = match &arguments.agent {
        Some(agent) => agent.canonicalize()?,
        None => setup::build_agent(cache)?,
    };
    let infrastructure = Infrastructure::new(&account, &std::env::current_dir()?)?;
    let home = std::env::home_dir().map(|home| home.display().to_string());
    let private_words = home.into_iter().chain([account.id.clone(), address.to_string()]);
    let mut report = Report::begin(&infrastructure.folder, private_words.collect())?;
    let folder = infrastructure.folder.display();
    let clean_up = format!("cargo lab aws-trial --region {} --clean-up {folder}", account.region);
    println!("Should this end before it has deleted everything, run: {clean_up}");
    interrupt::catch()?;
    let outcome = try_everything(arguments, &infrastructure, (&agent, address), &mut report);
    let deleted = report.step("Delete everything", || infrastructure.delete());
    println!("Please send us {}", report.file.display());
    deleted.with_context(|| format!("SOME RESOURCES MAY STILL COST MONEY. Run: {clean_up}"))?;
    outcome
}

/// For the lab's own test of them, on a cluster whose store is still empty.
pub fn exercise_alone(cluster: &Cluster) -> Result<()> {
    cluster.exercise(&mut Report::begin(&cluster.folder, Vec::new())?)
}

fn try_everything(
    arguments: &Arguments,
    infrastructure: &Infrastructure,
    (agent, address): (&Path, Ipv4Addr),
    report: &mut Report,
) -> Result<()> {
    let ami = match &arguments.ami {
        Some(ami) => ami.clone(),
        None => report.step("Bake an image", || {
            infrastructure.bake(agent, arguments.subnet.as_deref())
        })?,
    };
    let cluster = Cluster {
        agent: agent.into(),
        store: infrastructure.store(),
        region: arguments.region.clone(),
        folder: infrastructure.folder.clone(),
        wait: arguments.wait,
        nodes: NODES,
    };
    interrupt::check()?;
    report.step("Apply the Terraform module", || {
        infrastructure.apply(&cluster, &ami, address)
    })?;
    cluster.exercise(report)
}

fn is_confirmed() -> Result<bool> {
    print!("Go ahead? Type yes: ");
    std::io::stdout().flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(answer.trim() == "yes")
}

fn public_address() -> Result<Ipv4Addr> {
    let answer = command("curl", "-4fsS https://checkip.amazonaws.com").text();
    Ok(answer.context("cannot learn your address; give --address")?.parse()?)
}
