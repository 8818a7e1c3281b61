//! What can be told from the text of a shell script in user data. Nothing here runs it.

use super::USER_DATA;
use super::unpack::UnpackBudget;
use crate::eks;
use agent_model::problem::Problem;
use agent_ports::paths;
use std::collections::BTreeMap;

/// kOps' script has `kube_env.yaml` as a here-document, or compressed in an `echo`.
pub fn kube_env(script: &str, budget: &mut UnpackBudget) -> Result<Option<String>, Problem> {
    const END: &str = "__EOF_KUBE_ENV";
    let mut lines = script
        .lines()
        .map(str::trim_end)
        .skip_while(|line| !line.contains("> conf/kube_env.yaml"));
    let Some(first) = lines.next() else { return Ok(None) };
    Ok(Some(match first.split('"').nth(1) {
        Some(packed) => String::from_utf8_lossy(&budget.unpack(packed.as_bytes())?).into(),
        None => lines
            .take_while(|line| *line != END)
            .flat_map(|line| [line, "\n"])
            .collect(),
    }))
}

/// One program with its arguments, without their quotes. Each redirection is a word of its own.
struct Command(Vec<String>);

/// The commands of one line. This is no shell: it knows quotes and operators, and expands nothing.
fn commands_in(line: &str) -> Vec<Command> {
    const SEPARATORS: [&str; 3] = ["&&", "|", ";"];
    const PREFIXES: [&str; 7] = ["sudo", "bash", "sh", "exec", "then", "else", "do"];
    let mut spaced = line.to_owned();
    for operator in SEPARATORS.into_iter().chain([">", "<<"]) {
        spaced = spaced.replace(operator, &format!(" {operator} "));
    }
    spaced = spaced.replace(">  >", ">>");
    // A quote may span several lines.
    let words = shlex::split(&spaced).unwrap_or_else(|| spaced.split_whitespace().map(String::from).collect());
    let command = |words: &[String]| {
        Command(
            words
                .iter()
                .skip_while(|word| PREFIXES.contains(&word.as_str()))
                .cloned()
                .collect(),
        )
    };
    words
        .split(|word| SEPARATORS.contains(&word.as_str()))
        .map(command)
        .filter(|command| !command.0.is_empty())
        .collect()
}

/// A word that is only a variable becomes the path that the script has given that variable.
fn commands(script: &str) -> Vec<Command> {
    let joined = script.replace("\\\n", " ");
    let lines = joined.lines().filter(|line| !line.trim_start().starts_with('#'));
    let mut commands: Vec<Command> = lines.flat_map(commands_in).collect();
    let mut paths = BTreeMap::new();
    for word in commands.iter_mut().flat_map(|command| &mut command.0) {
        if let Some((name, path)) = word.split_once("=/") {
            paths.insert(name.to_owned(), format!("/{path}"));
        } else if let Some(path) = word
            .strip_prefix('$')
            .and_then(|name| paths.get(name.trim_matches(['{', '}'])))
        {
            word.clone_from(path);
        }
    }
    commands
}

impl Command {
    /// The program's name, without its directory.
    fn program(&self) -> &str {
        self.0
            .first()
            .and_then(|path| path.rsplit('/').next())
            .unwrap_or_default()
    }

    fn has(&self, word: &str) -> bool {
        self.0.iter().any(|own| own == word)
    }

    fn mentions(&self, text: &str) -> bool {
        self.0.iter().any(|word| word.contains(text))
    }

    fn writes_to(&self, path: &str) -> bool {
        let is_redirected = self
            .0
            .windows(2)
            .any(|pair| matches!(pair[0].as_str(), ">" | ">>") && pair[1] == path);
        let arguments: Vec<&str> = self
            .0
            .iter()
            .map(String::as_str)
            .take_while(|word| !word.starts_with(['<', '>']))
            .collect();
        let is_its_target = match self.program() {
            "tee" => arguments.contains(&path),
            "sed" => arguments.contains(&path) && arguments.iter().any(|word| word.starts_with("-i")),
            "cp" | "mv" | "install" => arguments.last() == Some(&path),
            _ => false,
        };
        is_redirected || is_its_target
    }
}

/// The file to which a line copies its here-document unchanged, with `cat` or `tee`.
fn target_of_copy(line: &str) -> Option<String> {
    let mut commands = commands_in(line);
    commands.retain(|command| command.program() != "mkdir");
    let copies =
        |command: &Command| matches!(command.program(), "cat" | "tee") && !command.has(">>") && !command.has("-a");
    if !commands.iter().all(copies) {
        return None;
    }
    let mut arguments = commands.into_iter().flat_map(|command| command.0.into_iter().skip(1));
    arguments.find(|word| word.starts_with('/') && word != "/dev/null" && !word.contains('$'))
}

/// By path, the files that the script writes with `cat > PATH << END`, where the shell expands nothing.
/// A command that is indented or inside an `if` may never run, and is left out.
pub fn here_documents(script: &str) -> Vec<(String, Vec<u8>)> {
    let mut files = Vec::new();
    let mut open_conditions = 0_usize;
    let mut lines = script.lines();
    while let Some(line) = lines.next() {
        for command in commands(line) {
            match command.program() {
                "if" | "case" => open_conditions += 1,
                "fi" | "esac" => open_conditions = open_conditions.saturating_sub(1),
                _ => {}
            }
        }
        let Some((_, after)) = line.split_once("<<").filter(|_| !line.trim_start().starts_with('#')) else {
            continue;
        };
        let after = after.trim_start_matches('-');
        let first_word = commands_in(after).into_iter().flat_map(|command| command.0).next();
        let Some(end) = first_word.filter(|_| !after.starts_with('<')) else {
            continue;
        };
        let body: String = lines
            .by_ref()
            .take_while(|line| line.trim() != end)
            .flat_map(|line| [line, "\n"])
            .collect();
        let is_literal = after.trim_start().starts_with(['"', '\'', '\\']) || !body.contains(['$', '`', '\\']);
        let always_runs = open_conditions == 0 && !line.starts_with(char::is_whitespace);
        if let Some(path) = target_of_copy(line).filter(|_| is_literal && always_runs) {
            files.push((path, body.into_bytes()));
        }
    }
    files
}

pub fn has_unforeseen_drop_in(script: &str) -> bool {
    let may_write = |command: &&Command| {
        command.mentions("nodeadm.d") && !matches!(command.program(), "mkdir" | "chmod" | "chown" | "ls" | "nodeadm")
    };
    let foreseen = here_documents(script)
        .iter()
        .filter(|(path, _)| path.starts_with(paths::NODE_CONFIGS))
        .count();
    commands(script).iter().filter(may_write).count() > foreseen
}

/// Refuses user data that edits a file which the agent keeps as the NodeConfig says.
pub fn check_generated_files(is_edited: impl Fn(&str) -> bool) -> Result<(), Problem> {
    match eks::GENERATED_FILES.into_iter().find(|(path, _)| is_edited(path)) {
        Some((path, field)) => Err(
            Problem::new(USER_DATA, format!("it edits {path}, and the agent would undo that"))
                .suggest(format!("make the change in {field}")),
        ),
        None => Ok(()),
    }
}

/// Refuses a script that counts on something that only EKS' own images do.
pub fn check_for_eks(script: &str, has_node_config: bool) -> Result<(), Problem> {
    let refuse = |message: &str, advice: &str| Err(Problem::new(USER_DATA, message).suggest(advice));
    for command in commands(script) {
        let calls_nodeadm = command
            .0
            .windows(2)
            .any(|pair| pair[0].ends_with("nodeadm") && pair[1] == "init");
        let names_other_source = command.mentions("file://") && !command.mentions(paths::NODE_CONFIGS);
        if calls_nodeadm && (names_other_source || !has_node_config) {
            let advice = format!(
                "remove that call, and write the NodeConfig to a file in {}",
                paths::NODE_CONFIGS
            );
            return refuse(
                "a script calls `nodeadm init`, and an image with the agent has no nodeadm",
                &advice,
            );
        }
        if command.has("/etc/eks/bootstrap.sh") && !has_node_config {
            let advice = "give a NodeConfig instead, as for Amazon Linux 2023: see docs/eks.md";
            return refuse(
                "a script calls /etc/eks/bootstrap.sh, which is from EKS' older images",
                advice,
            );
        }
        if has_node_config {
            check_generated_files(|path| command.writes_to(path))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_here_documents_that_the_shell_leaves_alone_are_foreseen() {
        let foreseen = |script: &str| {
            here_documents(script)
                .pop()
                .map(|(path, bytes)| (path, String::from_utf8(bytes)))
        };
        for script in [
            "cat > /a << END\nx: 1\nEND\necho",
            "cat <<'END' >/a\nx: 1\nEND",
            "if true; then :; fi\nmkdir -p /b && cat > /a << END\nx: 1\nEND",
            "cat <<-\"END\" | tee /a > /dev/null\nx: 1\n\tEND",
        ] {
            assert_eq!(foreseen(script), Some(("/a".into(), Ok("x: 1\n".into()))), "{script}");
        }
        assert_eq!(
            foreseen("cat > /a << 'END'\n$x\nEND"),
            Some(("/a".into(), Ok("$x\n".into())))
        );
        for script in [
            "cat > /a << END\n$x\nEND",
            "cat >> /a << END\nx\nEND",
            "  cat > /a << END\nx\nEND",
            "if false; then\ncat > /a << END\nx\nEND\nfi",
        ] {
            assert_eq!(foreseen(script), None, "{script}");
        }
    }

    #[test]
    fn a_script_may_read_the_generated_files_but_not_edit_them() {
        for line in [
            "echo x >> /etc/containerd/config.toml",
            "sed -i 's/a/b/' /etc/containerd/config.toml",
            "cat << END | tee -a /etc/containerd/config.toml",
            "jq . /tmp/x > \"/etc/kubernetes/kubelet/config.json\"",
            "mv /tmp/x /etc/kubernetes/kubelet/config.json",
            "CFG=/etc/kubernetes/kubelet/config.json; echo \"$(jq '.a=1' $CFG)\" > $CFG",
            "sudo sed -i 's|a|b|' \\\n /etc/containerd/config.toml && systemctl restart containerd",
        ] {
            assert!(
                check_for_eks(line, true).unwrap_err().message.contains("would undo"),
                "{line}"
            );
        }
        for line in [
            "# echo x >> /etc/containerd/config.toml",
            "cp /etc/containerd/config.toml /tmp",
            "dnf install -y jq && jq . /etc/kubernetes/kubelet/config.json",
            "sed -i s/a/b/ /etc/foo; cat /etc/containerd/config.toml",
            "cp /etc/containerd/config.toml /etc/containerd/config.toml.old",
            "echo {} > /etc/kubernetes/kubelet/config.json.d/50-mine.conf",
        ] {
            assert_eq!(check_for_eks(line, true), Ok(()), "{line}");
        }
    }
}
