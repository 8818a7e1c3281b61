//! What a bake or a node downloads, at the real addresses: Debian's packages, the releases of Kubernetes and containerd,
//! and stand-ins for AWS's two programs.

use crate::harness::addresses::DOWNLOADS;
use crate::harness::place::Place;
use crate::harness::process::{Run, command};
use crate::harness::setup::{KUBERNETES, authority, project};
use crate::harness::tls;
use anyhow::Result;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

/// Only a name. The archive holds the containerd of Debian 14, whichever 2.x that is.
pub const CONTAINERD: &str = "2.0.0";

/// Among the disks, so that it goes when the run ends.
const ROOT: &str = "disks/downloads";

pub fn kubernetes_url(version: &str, program: &str) -> String {
    format!("https://{}/{program}", kubernetes_folder(version))
}

fn kubernetes_folder(version: &str) -> String {
    format!("dl.k8s.io/release/v{version}/bin/linux/amd64")
}

/// Nothing but these releases of Kubernetes.
pub async fn serve_kubernetes(place: &Place<'_>, versions: &[&str]) -> Result<()> {
    for version in versions {
        publish_kubernetes(place, &place.path(ROOT), version)?;
    }
    serve_what_is_published(place).await
}

pub async fn serve(place: &Place<'_>) -> Result<()> {
    let root = place.path(ROOT);
    publish_packages(place, &root.join("deb.debian.org"))?;
    publish_kubernetes(place, &root, KUBERNETES)?;
    publish_containerd(
        place,
        &root.join(format!(
            "github.com/containerd/containerd/releases/download/v{CONTAINERD}"
        )),
    )?;
    publish_ecr_provider(&root.join("artifacts.k8s.io/binaries/cloud-provider-aws/v1.31.7/linux/amd64"))?;
    publish_ssm_agent(&root.join("s3.amazonaws.com/ec2-downloads-windows/SSMAgent/latest/debian_amd64"))?;
    serve_what_is_published(place).await
}

async fn serve_what_is_published(place: &Place<'_>) -> Result<()> {
    let root = place.path(ROOT);
    let file = async move |headers: HeaderMap, uri: Uri| {
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
        let path = root.join(format!("{}{}", host.unwrap_or("no-host"), uri.path()));
        fs::read(path).or(Err(StatusCode::NOT_FOUND))
    };
    let identity = authority::issue(place.cache, &DOWNLOADS)?;
    tls::serve((DOWNLOADS.address, 443), &identity, axum::Router::new().fallback(file)).await
}

fn publish_packages(place: &Place, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    Ok(symlink(place.cache.stock_packages(), folder.join("debian"))?)
}

fn publish_kubernetes(place: &Place, root: &Path, version: &str) -> Result<()> {
    let folder = root.join(kubernetes_folder(version));
    for program in ["kubelet", "kubeadm", "kubectl"] {
        publish_program(&place.cache.kubernetes_of(version, program), &folder, program)?;
    }
    Ok(())
}

/// Beside it is its bare hash.
fn publish_program(program: &Path, folder: &Path, name: &str) -> Result<()> {
    fs::create_dir_all(folder)?;
    symlink(program, folder.join(name))?;
    let sum = command("sha256sum", name).current_dir(folder).text()?;
    let hash = sum.split(' ').next().unwrap_or_default();
    Ok(fs::write(folder.join(format!("{name}.sha256")), hash)?)
}

fn publish_ecr_provider(folder: &Path) -> Result<()> {
    let stand_in = project("vm-tests/image/overlay/usr/local/bin/lab-ecr-provider");
    publish_program(&stand_in, folder, "ecr-credential-provider-linux-amd64")
}

/// A package with the real one's name and unit, which does nothing.
fn publish_ssm_agent(folder: &Path) -> Result<()> {
    let control = "Package: amazon-ssm-agent\nVersion: 0\nArchitecture: all\nMaintainer: lab\nDescription: stand-in\n";
    let unit = "[Service]\nExecStart=sleep infinity\n[Install]\nWantedBy=multi-user.target\n";
    for (path, text) in [
        ("tree/DEBIAN/control", control),
        ("tree/usr/lib/systemd/system/amazon-ssm-agent.service", unit),
    ] {
        fs::create_dir_all(folder.join(path).with_file_name(""))?;
        fs::write(folder.join(path), text)?;
    }
    let mut build = command("dpkg-deb", "--build tree amazon-ssm-agent.deb");
    build.current_dir(folder).text().map(drop)
}

/// Beside the archive is its hash and its name.
fn publish_containerd(place: &Place, folder: &Path) -> Result<()> {
    let archive = format!("containerd-{CONTAINERD}-linux-amd64.tar.gz");
    fs::create_dir_all(folder)?;
    command("tar", "--create --use-compress-program")
        .args(["gzip --fast", "--file"])
        .arg(folder.join(&archive))
        .arg("bin")
        .current_dir(place.cache.containerd_2().join("usr"))
        .text()?;
    let sum = command("sha256sum", &archive).current_dir(folder).text()?;
    Ok(fs::write(folder.join(format!("{archive}.sha256sum")), sum + "\n")?)
}
