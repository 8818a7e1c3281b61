//! systemd units.

use super::File;
use crate::ports::INPUTS_VARIABLE;
use crate::text::sha256_hex;

/// A service and every file that it reads at start.
///
/// The last file is a drop-in that puts a digest of the rest in the service's environment. Comparing that
/// with what systemd has loaded, and with what the process was started with, shows whether a reload or a
/// restart is owed. No flag is needed, so a crash between two steps loses nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub unit: &'static str,
    pub files: Vec<File>,
    pub inputs: String,
}

impl Service {
    pub(super) fn new(unit: &'static str, mut files: Vec<File>, settings: &str) -> Self {
        let digests: String = files.iter().map(|file| sha256_hex(&file.content.bytes) + &file.path).collect();
        let mut inputs = sha256_hex(digests + settings);
        inputs.truncate(16);
        // It sorts after kubeadm's 10-kubeadm.conf, which would otherwise replace our command line.
        let path = format!("/etc/systemd/system/{unit}.d/90-bootstrap-agent.conf");
        files.push(File::commented(path, format!("[Service]\n{settings}Environment={INPUTS_VARIABLE}={inputs}\n")));
        Self { unit, files, inputs }
    }
}

/// One argument of a command line in a unit, such that systemd passes on exactly `text`.
pub(super) fn quote(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "-_=/.,:".contains(c)) {
        return text.into();
    }
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%").replace('$', "$$"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn specifiers_and_variables_stay_text() {
        assert_eq!(super::quote("--a=b,c"), "--a=b,c");
        assert_eq!(super::quote(r#"--a=5% $HOME "x" ; \"#), r#""--a=5%% $$HOME \"x\" ; \\""#);
    }
}
