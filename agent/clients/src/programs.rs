//! Asking an installed program for its version.

use agent_model::finding::{Code, Finding};
use agent_ports::Ports;
use agent_ports::names::Version;

pub fn not_installed(program: &str) -> Finding {
    Finding::new(Code::ProgramMissing, format!("{program} is not installed")).fixed_by(format!(
        "Install {program} in the image, in /usr/bin or /usr/local/bin."
    ))
}

/// The version of an installed program.
pub async fn version_of(ports: &Ports, program: &str) -> Result<Version, Finding> {
    let fix = || format!("Try `{program} --version`. It may be damaged or for another CPU, or the machine overloaded.");
    let output = ports
        .host
        .version_of(program)
        .await
        .map_err(|fault| Finding::from(fault).fixed_by(fix()))?;
    let output = output.ok_or_else(|| not_installed(program))?;
    Version::find(&output).ok_or_else(|| {
        Finding::new(Code::ProgramMissing, format!("{program} does not tell its version")).with("output", &output)
    })
}
