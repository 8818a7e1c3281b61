//! Servers that last as long as a test, in its own network.

use agent_clients::etcd::client::Client;
use agent_host::LinuxNetwork;
use agent_model::pki::Authority;
use agent_ports::{ApiAccess, Credential, Ports};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub struct Server {
    process: Child,
    log: PathBuf,
}

impl Server {
    pub fn start(program: impl AsRef<OsStr>, directory: &Path, flags: &[String]) -> Self {
        let log = directory
            .join(Path::new(&program).file_name().unwrap())
            .with_extension("log");
        let mut command = Command::new(program);
        command.args(flags).env_clear().current_dir(directory);
        let process = command.stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap();
        Self { process, log }
    }

    pub async fn until(&mut self, test: impl AsyncFn() -> bool) {
        for _ in 0..1200 {
            if test().await {
                return;
            } else if self.process.try_wait().unwrap().is_some() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        panic!("it never got there:\n{}", std::fs::read_to_string(&self.log).unwrap());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// Only the network is real.
pub fn ports() -> Ports {
    let simulated = std::thread::spawn(|| agent_sim::simulate(1, async |world| world.operator().0));
    Ports {
        network: Arc::new(LinuxNetwork::default()),
        ..simulated.join().unwrap()
    }
}

pub async fn etcd(program: &OsStr, directory: &Path, flags: &[String]) -> (Server, Client) {
    let client = Client(ApiAccess {
        endpoint: "http://127.0.0.1:2379".into(),
        server_name: None,
        ca: Authority::generate("unused", SystemTime::now()).unwrap().certificates,
        credential: Credential::Anonymous,
    });
    let (mut server, ports) = (Server::start(program, directory, flags), ports());
    server.until(async || client.members(&ports).await.is_ok()).await;
    (server, client)
}
