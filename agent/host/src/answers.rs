//! What programs say of their versions. Starting a large Go program costs more than anything else in a pass, so each is
//! asked once: when the image is baked, or else when its answer is first needed.

use crate::{command, files};
use agent_ports::paths;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};
use tokio::sync::Mutex;

#[derive(Clone, Copy)]
pub enum Question {
    Version,
    /// Which versions of the CNI specification a plugin speaks.
    CniVersions,
}

/// A file's inode and change time: when these are the same, so is the program. An AMI keeps both.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
    inode: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

impl Stamp {
    fn of(path: &Path) -> io::Result<Self> {
        let file = fs::metadata(path)?;
        Ok(Self {
            inode: file.ino(),
            changed_seconds: file.ctime(),
            changed_nanoseconds: file.ctime_nsec(),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Answer {
    stamp: Stamp,
    output: String,
}

#[derive(Default)]
pub struct Answers(Mutex<BTreeMap<PathBuf, Answer>>);

impl Answers {
    /// The file only saves time, so one that cannot be read counts as empty.
    pub fn saved_in(file: &Path) -> Self {
        let bytes = fs::read(file).unwrap_or_default();
        Self(Mutex::new(serde_json::from_slice(&bytes).unwrap_or_default()))
    }

    /// `None` if the program is not installed.
    pub async fn ask(&self, program: &str, question: Question) -> io::Result<Option<String>> {
        let Some(path) = command::find(program) else {
            return Ok(None);
        };
        let stamp = Stamp::of(&path)?;
        if let Some(known) = self.0.lock().await.get(&path)
            && known.stamp == stamp
        {
            return Ok(Some(known.output.clone()));
        }
        let mut command = command::new(program)?;
        match question {
            Question::Version => command.arg("--version"),
            Question::CniVersions => command.env("CNI_COMMAND", "VERSION"),
        };
        let output = command::stdout(command::output_within(command, 30).await?)?;
        let answer = Answer {
            stamp,
            output: output.clone(),
        };
        self.0.lock().await.insert(path, answer);
        Ok(Some(output))
    }

    async fn save_in(self, file: &Path) -> io::Result<Vec<PathBuf>> {
        let answers = self.0.into_inner();
        files::write(file, &serde_json::to_vec_pretty(&answers)?[..], 0o644, None)?;
        Ok(answers.into_keys().collect())
    }
}

/// Asks every program that a boot would, and saves the answers in the image. Gives the programs that answered.
pub async fn prepare_image() -> io::Result<Vec<PathBuf>> {
    let answers = Answers::default();
    for program in ["containerd", "kubelet"] {
        let asked = answers.ask(program, Question::Version).await;
        asked.map_err(|error| io::Error::other(format!("`{program} --version` fails: {error}")))?;
    }
    for directory in paths::CNI_PLUGIN_DIRECTORIES {
        for entry in fs::read_dir(directory).into_iter().flatten() {
            // Not every file there is a plugin. One that gives no answer is asked at boot, if the config names it.
            let plugin = entry?.path();
            answers.ask(&plugin.to_string_lossy(), Question::CniVersions).await.ok();
        }
    }
    answers.save_in(Path::new(paths::PROGRAM_ANSWERS)).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[tokio::test]
    async fn a_saved_answer_counts_until_the_program_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let [program, file] = ["program", "answers.json"].map(|name| directory.path().join(name));
        let version = async || {
            let answers = Answers::saved_in(&file);
            let output = answers.ask(program.to_str().unwrap(), Question::Version).await.unwrap();
            answers.save_in(&file).await.unwrap();
            output.unwrap()
        };
        symlink("/usr/bin/sort", &program).unwrap();
        assert!(version().await.starts_with("sort"));

        let tampered = fs::read_to_string(&file).unwrap().replace("sort", "saved");
        fs::write(&file, tampered).unwrap();
        assert!(version().await.starts_with("saved"));

        fs::remove_file(&program).unwrap();
        symlink("/usr/bin/uniq", &program).unwrap();
        assert!(version().await.starts_with("uniq"));

        fs::write(&file, "{ cut sh").unwrap();
        assert!(version().await.starts_with("uniq"));
    }
}
