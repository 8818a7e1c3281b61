//! QEMU's monitor.

use crate::harness::process::eventually;
use anyhow::{Result, bail};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpStream;

pub struct Monitor(BufReader<TcpStream>);

impl Monitor {
    pub fn connect(port: u16) -> Result<Self> {
        let stream = eventually(60, "QEMU's monitor", || Ok(TcpStream::connect(("127.0.0.1", port))?))?;
        let mut monitor = Self(BufReader::new(stream));
        monitor.execute("qmp_capabilities", json!({})).map(|_| monitor)
    }

    /// Once QEMU has ended, the error is one of I/O.
    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        writeln!(
            self.0.get_mut(),
            "{}",
            json!({ "execute": command, "arguments": arguments })
        )?;
        for line in (&mut self.0).lines() {
            let reply: Value = serde_json::from_str(&line?)?;
            if let Some(error) = reply.get("error") {
                bail!("{command}: {}", error["desc"]);
            } else if let Some(value) = reply.get("return") {
                return Ok(value.clone());
            }
        }
        Err(std::io::Error::from(ErrorKind::UnexpectedEof).into())
    }
}
