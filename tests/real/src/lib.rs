//! Local servers for testing the real adapters. Everything listens on loopback.

use anyhow::{Context, Result, ensure};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};

/// Serves `routes` until the test ends, and returns the server's URL.
pub async fn serve(routes: axum::Router) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(url)
}

/// `None` unless `MOTO_SERVER` names the program, as it does under `cargo lab test`.
pub fn moto_program() -> Result<Option<std::ffi::OsString>> {
    let program = std::env::var_os("MOTO_SERVER");
    if program.is_none() {
        // Not `eprintln!`, which the test harness would hide.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            b"skipped: MOTO_SERVER is not set; `cargo lab test` sets it\n",
        )?;
    }
    Ok(program)
}

/// A plain moto server: an account of AWS's wire formats that we did not write.
pub struct Moto {
    pub url: String,
    process: Child,
}

impl Moto {
    pub async fn start() -> Result<Option<Self>> {
        let Some(program) = moto_program()? else {
            return Ok(None);
        };
        let address = TcpListener::bind("127.0.0.1:0").await?.local_addr()?;
        let mut command = Command::new(program);
        command
            .args(["-H", "127.0.0.1", "-p", &address.port().to_string()])
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut moto = Self {
            url: format!("http://{address}"),
            process: command.spawn()?,
        };
        while TcpStream::connect(address).await.is_err() {
            ensure!(moto.process.try_wait()?.is_none(), "moto has ended");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(Some(moto))
    }

    /// A raw request, for setting things up. moto tells the service from the signature's scope.
    pub async fn send(&self, service: &str, method: &str, path: &str, body: &str) -> Result<String> {
        let scope = format!(
            "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/{service}/aws4_request, SignedHeaders=host, Signature=0"
        );
        let kind = if body.starts_with("Version=") {
            "application/x-www-form-urlencoded"
        } else {
            "application/xml"
        };
        let request = reqwest::Client::builder()
            .no_proxy()
            .build()?
            .request(method.parse()?, format!("{}{path}", self.url));
        let reply = request
            .header("authorization", scope)
            .header("content-type", kind)
            .body(body.to_owned())
            .send()
            .await?;
        Ok(reply.error_for_status()?.text().await?)
    }

    /// The same, returning the text of the first `element` in the reply.
    pub async fn create(&self, service: &str, path: &str, body: &str, element: &str) -> Result<String> {
        let reply = self.send(service, "POST", path, body).await?;
        let (_, rest) = reply
            .split_once(&format!("<{element}>"))
            .with_context(|| format!("no {element} in {reply}"))?;
        Ok(rest.split('<').next().unwrap_or_default().into())
    }
}

impl Drop for Moto {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
