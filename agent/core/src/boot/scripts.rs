//! What can be told from the text of a shell script in user data. Nothing here runs it.

use super::USER_DATA;
use super::unpack::Room;
use crate::config::Problem;
use crate::{eks, paths};

/// kOps' script has `kube_env.yaml` as a here-document, or compressed in an `echo`.
pub fn kube_env(script: &str, room: &mut Room) -> Result<Option<String>, Problem> {
    const END: &str = "__EOF_KUBE_ENV";
    let mut lines = script.lines().map(str::trim_end).skip_while(|line| !line.contains("> conf/kube_env.yaml"));
    let Some(first) = lines.next() else { return Ok(None) };
    Ok(Some(match first.split('"').nth(1) {
        Some(packed) => String::from_utf8_lossy(&room.unpack(packed.as_bytes())?).into(),
        None => lines.take_while(|line| *line != END).flat_map(|line| [line, "\n"]).collect(),
    }))
}

fn commands(script: &str) -> impl Iterator<Item = &str> {
    script.lines().filter(|line| !line.trim_start().starts_with('#'))
}

/// The words of a line, without their quotes, and with each redirection as a word of its own.
fn words(line: &str) -> Vec<String> {
    let spaced = line.replace('>', " > ").replace("<<", " << ").replace(['|', ';'], " ").replace(">  >", ">>");
    spaced.split_whitespace().map(|word| word.replace(['"', '\'', '\\'], "")).collect()
}

/// Whether the line plainly writes to the file at `path`.
fn writes_to(line: &str, path: &str) -> bool {
    let words = words(line);
    let has = |program: &str| words.iter().any(|word| word == program);
    let is_target = |word: &String| word == path;
    let is_redirected = words.windows(2).any(|pair| pair[0].starts_with('>') && is_target(&pair[1]));
    let after_tee = || words.iter().skip_while(|word| *word != "tee").take_while(|word| *word != "<");
    let edits_in_place = has("sed") && words.iter().any(|word| word.starts_with("-i"));
    let ends_with_its_target = edits_in_place || has("cp") || has("mv") || has("install");
    is_redirected || after_tee().any(is_target) || (ends_with_its_target && words.last().is_some_and(is_target))
}

/// By path, the files that the script writes with `cat > PATH << END`, where the shell expands nothing.
/// An indented command may well be under a condition, and is left out.
pub fn here_documents(script: &str) -> Vec<(String, Vec<u8>)> {
    let mut files = Vec::new();
    let mut lines = script.lines();
    while let Some(line) = lines.next() {
        let Some((_, after)) = line.split_once("<<").filter(|_| !line.trim_start().starts_with('#')) else { continue };
        let after = after.trim_start_matches('-');
        let Some(end) = words(after).into_iter().next().filter(|_| !after.starts_with('<')) else { continue };
        let body: String = lines.by_ref().take_while(|line| line.trim() != end).flat_map(|line| [line, "\n"]).collect();
        let is_literal = after.trim_start().starts_with(['"', '\'', '\\']) || !body.contains(['$', '`', '\\']);
        let words = words(line);
        let is_plain_copy = ["cat", "tee", "sudo tee"].iter().any(|program| line.starts_with(program))
            && !words.iter().any(|word| [">>", "-a", "envsubst", "sed"].contains(&word.as_str()));
        let path = words.iter().find(|word| word.starts_with('/') && *word != "/dev/null" && !word.contains('$'));
        if let Some(path) = path.filter(|_| is_literal && is_plain_copy) {
            files.push((path.clone(), body.into_bytes()));
        }
    }
    files
}

pub fn has_unforeseen_drop_in(script: &str) -> bool {
    let mentions = commands(script).filter(|line| line.contains("nodeadm.d") && !line.contains("mkdir")).count();
    mentions > here_documents(script).iter().filter(|(path, _)| path.starts_with(paths::NODE_CONFIGS)).count()
}

/// Refuses a script that counts on something that only EKS' own images do.
pub fn check_for_eks(script: &str, has_node_config: bool) -> Result<(), Problem> {
    let refuse = |message: &str, advice: &str| Err(Problem::new(USER_DATA, message).suggest(advice));
    for line in commands(script) {
        let words = words(line);
        let calls_nodeadm = words.windows(2).any(|pair| pair[0].ends_with("nodeadm") && pair[1] == "init");
        let names_other_source = line.contains("file://") && !line.contains(paths::NODE_CONFIGS);
        if calls_nodeadm && (names_other_source || !has_node_config) {
            let advice = format!("remove that call, and write the NodeConfig to a file in {}", paths::NODE_CONFIGS);
            return refuse("a script calls `nodeadm init`, and an image with the agent has no nodeadm", &advice);
        }
        if line.contains("/etc/eks/bootstrap.sh") && !has_node_config {
            let advice = "give a NodeConfig instead, as for Amazon Linux 2023: see docs/eks.md";
            return refuse("a script calls /etc/eks/bootstrap.sh, which is from EKS' older images", advice);
        }
        for (path, field) in eks::GENERATED_FILES.into_iter().filter(|_| has_node_config) {
            if writes_to(line, path) {
                let message = format!("a script edits {path}, and the agent would undo that");
                return refuse(&message, &format!("make the change in {field}"));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_here_documents_that_the_shell_leaves_alone_are_foreseen() {
        let foreseen =
            |script: &str| here_documents(script).pop().map(|(path, bytes)| (path, String::from_utf8(bytes)));
        for script in [
            "cat > /a << END\nx: 1\nEND\necho",
            "cat <<'END' >/a\nx: 1\nEND",
            "cat <<-\"END\" | tee /a > /dev/null\nx: 1\n\tEND",
        ] {
            assert_eq!(foreseen(script), Some(("/a".into(), Ok("x: 1\n".into()))), "{script}");
        }
        assert_eq!(foreseen("cat > /a << 'END'\n$x\nEND"), Some(("/a".into(), Ok("$x\n".into()))));
        for script in ["cat > /a << END\n$x\nEND", "cat >> /a << END\nx\nEND", "  cat > /a << END\nx\nEND"] {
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
        ] {
            assert!(check_for_eks(line, true).unwrap_err().message.contains("would undo"), "{line}");
        }
        for line in [
            "# echo x >> /etc/containerd/config.toml",
            "cp /etc/containerd/config.toml /tmp",
            "cp /etc/containerd/config.toml /etc/containerd/config.toml.old",
            "echo {} > /etc/kubernetes/kubelet/config.json.d/50-mine.conf",
        ] {
            assert_eq!(check_for_eks(line, true), Ok(()), "{line}");
        }
    }
}
