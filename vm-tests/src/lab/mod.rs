//! One lab: a network, a cloud, DNS, a registry and perhaps a control plane. It must be made inside fresh namespaces.

pub mod contracts;
pub mod eks;
pub mod etcd;
pub mod guest;
pub mod iam;
pub mod kops;
mod scaling;
pub mod terraform;

use crate::cloud::aws::{self, SharedCloud};
use crate::cloud::control_plane::ControlPlane;
use crate::cloud::dns::Dns;
use crate::cloud::registry::Registry;
use crate::harness::addresses::{
    BRIDGE, GATEWAY, GATEWAY_6, METADATA, METADATA_6, MTU, PARENT_SERVER, PUBLIC_REGISTRY, RESOLVER, ROUTE53_SERVER,
    SITES,
};
use crate::harness::place::KUBECONFIG;
use crate::harness::place::Place;
use crate::harness::process::{Daemon, Run, command};
use crate::harness::setup::{Cache, Debian, PROGRAMS};
use crate::harness::tls;
use agent_sim::cloud::{Cloud, OPERATOR, REGION};
use agent_sim::example;
use anyhow::Result;
use guest::Guest;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const DNSMASQ: &str = "--keep-in-foreground --conf-file=/dev/null --pid-file= --user=root --log-facility=-";

pub struct Lab<'a> {
    pub place: Place<'a>,
    pub cloud: SharedCloud,
    pub dns: Dns,
    pub registry: Registry,
    /// One on the host, for guests that only join.
    pub control_plane: Option<ControlPlane>,
    _dhcp: Daemon,
    pub servers: tokio::runtime::Runtime,
}

impl<'a> Lab<'a> {
    pub fn start(cache: &'a Cache, name: &str, with_control_plane: bool) -> Result<Self> {
        let place = Place {
            cache,
            directory: cache.run_directory(name),
        };
        fs::remove_dir_all(&place.directory).ok();
        fs::create_dir_all(place.path("disks"))?;
        command("mount", "--bind")
            .arg(&place.directory)
            .arg(cache.rootfs(Debian::Trixie).join("run"))
            .text()?;
        command("mount", "--bind /dev")
            .arg(cache.rootfs(Debian::Trixie).join("dev"))
            .text()?;
        let addresses = [GATEWAY, RESOLVER, PARENT_SERVER, ROUTE53_SERVER, METADATA]
            .into_iter()
            .chain(SITES.map(|site| site.address))
            .map(|ip| format!("address add {ip}/16 dev {BRIDGE}\n"));
        // With a fixed MAC address, the bridge does not change its own as guests come and go.
        let links = format!("link set lo up\nlink add {BRIDGE} address 02:00:00:00:00:01 mtu {MTU} up type bridge\n");
        command("ip", "-batch -").text_from(&(links + &addresses.collect::<String>()))?;

        let (control_plane, ca) = with_control_plane
            .then(|| ControlPlane::start(&place))
            .transpose()?
            .unzip();
        let mut cloud = Cloud::with_example(1, &ca.unwrap_or_default());
        cloud.route53.sync_delay = std::time::Duration::from_secs(3);
        if with_control_plane {
            cloud.route53.first_zone().set(&example::record("api"), "A", &[GATEWAY]);
        }
        let cloud = SharedCloud::new(cloud);
        crate::cloud::router::start(&cloud)?;
        let servers = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()?;
        servers.block_on(aws::serve(&cloud, GATEWAY, METADATA))?;
        let dns = Dns::start(&place, &cloud, &servers)?;
        Ok(Self {
            _dhcp: dhcp(&place)?,
            registry: Registry::public(&place)?,
            place,
            cloud,
            dns,
            control_plane,
            servers,
        })
    }

    /// AWS, the metadata service, the registry and DNS over IPv6 too. Only a suite that needs it asks, since some hosts have none.
    pub fn serve_ipv6(&self) -> Result<Daemon> {
        let addresses = [GATEWAY_6, METADATA_6].map(|ip| format!("address add {ip}/64 dev {BRIDGE} nodad\n"));
        command("ip", "-batch -").text_from(&addresses.concat())?;
        self.servers.block_on(aws::serve(&self.cloud, GATEWAY_6, METADATA_6))?;
        self.servers
            .block_on(tls::forward((GATEWAY_6, 443), (PUBLIC_REGISTRY.address, 443)))?;
        let options = format!(
            "{DNSMASQ} --no-resolv --no-hosts --bind-interfaces --listen-address={GATEWAY_6} --server={RESOLVER}"
        );
        command("dnsmasq", &options).daemon(&self.place.path("dns-forwarder.log"))
    }

    /// Plain HTTP, at the gateway's address.
    pub fn serve(&self, port: u16, routes: axum::Router) -> Result<()> {
        let listener = self.servers.block_on(tokio::net::TcpListener::bind((GATEWAY, port)))?;
        self.servers.spawn(axum::serve(listener, routes).into_future());
        Ok(())
    }

    /// Where [`Self::image_with`] puts it.
    pub fn altered_image(&self) -> PathBuf {
        self.place.path("disks/altered.img")
    }

    pub fn take_out_of_image(&self, paths: &[&str]) -> Result<PathBuf> {
        let script = String::from_iter(paths.iter().map(|path| format!("rm {path}\n")));
        command("debugfs", "-w -f -")
            .arg(self.altered_image())
            .text_from(&script)?;
        Ok(self.altered_image())
    }

    /// The guests' image with other files in it, each a path there and a file here.
    pub fn image_with(&self, files: &[(String, PathBuf)]) -> Result<PathBuf> {
        let image = self.altered_image();
        command("cp", "--sparse=always")
            .arg(self.place.cache.image(Debian::Trixie))
            .arg(&image)
            .text()?;
        let replace = |(path, file): &(String, PathBuf)| {
            let (directory, name) = path.rsplit_once('/').unwrap_or_default();
            format!("cd {directory}\nrm {name}\nwrite {file:?} {name}\n")
        };
        let tree = self.place.cache.rootfs(Debian::Trixie);
        let directories = files
            .iter()
            .flat_map(|(path, _)| Path::new(path.trim_start_matches('/')).ancestors().skip(1));
        let missing: BTreeSet<_> = directories.filter(|directory| !tree.join(directory).exists()).collect();
        let make = missing
            .iter()
            .map(|directory| format!("mkdir /{}\n", directory.display()));
        command("debugfs", "-w -f -")
            .arg(&image)
            .text_from(&make.chain(files.iter().map(replace)).collect::<String>())?;
        Ok(image)
    }

    /// The guests' image with another version of Kubernetes' programs.
    pub fn image_with_kubernetes(&self, version: &str) -> Result<PathBuf> {
        let files = PROGRAMS.map(|program| {
            let directory = if program.starts_with("kube-") {
                "/usr/local/bin"
            } else {
                "/usr/bin"
            };
            let file = self.place.cache.kubernetes_of(version, program);
            (format!("{directory}/{program}"), file)
        });
        self.image_with(&files)
    }

    pub fn kubectl(&self, words: &str) -> Command {
        self.place.kubectl(words)
    }

    /// One of `agent cluster`'s commands, as an operator runs it from a laptop.
    pub fn agent(&self, words: &str) -> Command {
        self.agent_at(&self.place.cache.agent(), words)
    }

    pub fn agent_at(&self, program: &Path, words: &str) -> Command {
        self.as_the_operator(
            program,
            &format!("{words} --store {} --region {REGION}", example::STORE),
        )
    }

    /// A command that finds the lab's AWS, and no other.
    pub fn as_the_operator(&self, program: &Path, words: &str) -> Command {
        let mut command = command(program, words);
        command
            .env_clear()
            .envs([("AWS_ACCESS_KEY_ID", OPERATOR), ("AWS_SECRET_ACCESS_KEY", "lab")]);
        command.env("AWS_ENDPOINT_URL", format!("http://{GATEWAY}:4566"));
        command.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", format!("http://{GATEWAY}:1"));
        // Without HOME, the agent finds the user's real home in passwd. The record that `init` and `publish`
        // keep there would outlive this run's store.
        command.env("HOME", &self.place.directory);
        command
    }

    /// Points [`Self::kubectl`] at a guest's API server.
    pub fn use_api_of(&self, guest: &Guest) -> Result<()> {
        let kubeconfig = self
            .agent(&format!("cluster kubeconfig --server https://{}:6443", guest.address))
            .text()?;
        Ok(fs::write(self.place.path(KUBECONFIG), kubeconfig)?)
    }
}

/// Gives each MAC address the IP address that the cloud model gives its instance.
fn dhcp(place: &Place) -> Result<Daemon> {
    // cloud-init's client and networkd's send different client ids, and would otherwise get two addresses.
    let options = format!(
        "{DNSMASQ} --port=0 --interface={BRIDGE} \
         --leasefile-ro --no-ping --dhcp-authoritative --dhcp-ignore-clid --dhcp-range=172.20.0.0,static,255.255.0.0 \
         --dhcp-option=option:router,{GATEWAY} --dhcp-option=option:dns-server,{RESOLVER}"
    );
    let hosts = (10..30).map(|host| format!("--dhcp-host=02:00:00:00:00:{host:02x},172.20.0.{host},infinite"));
    command("dnsmasq", &options).args(hosts).daemon(&place.path("dhcp.log"))
}
