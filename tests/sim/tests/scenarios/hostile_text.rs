//! Users' text stays text: each file is read back as its own reader would, and must say just what the config did.

use crate::prelude::*;
use agent_core::report::outlets::Console;
use agent_core::report::view;
use agent_frontends::native;
use agent_model::file::File;
use agent_model::plan::NodePlan;
use agent_model::yaml;
use agent_sim::fuzz::{PIECES, is_printable};
use agent_sim::inputs::{EVERY_KEY, rendered};
use serde_json::Value;

fn hostile(random: &mut fastrand::Rng) -> String {
    let pieces: String = (0..random.usize(1..4))
        .map(|_| PIECES[random.usize(..PIECES.len())])
        .collect();
    ["", "x", "/x"][random.usize(..3)].to_owned() + &pieces + ["", "x"][random.usize(..2)]
}

/// The words of a command line, by the rules of systemd.service(5). It panics at what systemd would expand.
fn systemd_words(line: &str) -> Vec<String> {
    let (mut words, mut characters, mut quote) = (vec![String::new()], line.chars(), None);
    while let Some(character) = characters.next() {
        let word = words.last_mut().unwrap();
        match character {
            '%' | '$' => word.extend(
                characters
                    .next()
                    .filter(|it| *it == character)
                    .or_else(|| panic!("{line}")),
            ),
            '\\' => word.extend(
                characters
                    .next()
                    .filter(|it| "\\\"".contains(*it))
                    .or_else(|| panic!("{line}")),
            ),
            '"' | '\'' if quote.is_none_or(|open| open == character) => quote = quote.xor(Some(character)),
            ' ' | '\t' if quote.is_none() => words.push(String::new()),
            _ => word.push(character),
        }
    }
    words.into_iter().filter(|word| !word.is_empty()).collect()
}

/// What kubelet makes of a word in a container's command. It panics at a reference to a variable.
fn container_word(word: &Value) -> String {
    let parts: Vec<&str> = word.as_str().unwrap().split("$$").collect();
    assert!(parts.iter().all(|part| !part.contains("$(")), "{word}");
    parts.join("$")
}

fn documents(text: &str) -> Vec<Value> {
    // Go's parser follows YAML 1.1, which folds the second kind and refuses the first.
    assert!(!text.contains(|c| matches!(c, '\x7f'..='\u{9f}' | '\u{ffff}') || matches!(c, '\u{2028}' | '\u{2029}')));
    yaml::documents("", text).ok().unwrap()
}

fn check_files(config: &native::ClusterConfig, node: &NodePlan, files: &[File]) {
    let text = |ending: &str| {
        files
            .iter()
            .find(|file| file.path.ends_with(ending))
            .unwrap()
            .content
            .text()
    };
    let lines = |ending| {
        Vec::from_iter(
            text(ending)
                .replace("\\\n", " ")
                .split(['\n', '\r'])
                .skip(1)
                .map(String::from),
        )
    };
    let raw_lines = |ending| Vec::from_iter(text(ending).split_terminator(['\n', '\r']).skip(1).map(String::from));
    for file in files {
        assert!(
            file.path.split('/').all(|part| part != "..") && is_printable(&file.path),
            "{file:?}"
        );
        assert!(
            node.machine.extras.files.contains(file) || !file.content.bytes.contains(&0),
            "{file:?}"
        );
    }

    let unit = lines("kubelet.service.d/90-bootstrap-agent.conf");
    let flags = node
        .kubelet
        .flags
        .iter()
        .map(|(flag, value)| format!("--{flag}={value}"));
    assert_eq!(
        systemd_words(&unit[3]),
        Vec::from_iter(["ExecStart=kubelet".into()].into_iter().chain(flags))
    );
    // systemd drops a line that is not what it calls valid UTF-8.
    assert!(unit.len() == 12 && !unit[3].contains('\u{ffff}'), "{unit:?}");
    let group = config.groups.values().next().unwrap();
    assert_eq!(
        systemd_words(&unit[7]),
        [format!("ConditionPathIsMountPoint={}", group.volumes[0].mount)]
    );
    let proxy = text("proxy.env");
    assert!(
        proxy.lines().count() == 3 && proxy.matches(['"', '\\', '`']).count() == 6,
        "{proxy}"
    );
    let (hosts, mirror) = (
        text("hosts.toml").parse::<toml::Table>().unwrap(),
        config.containerd.mirrors.values().next(),
    );
    assert!(
        hosts["host"]
            .as_table()
            .unwrap()
            .keys()
            .map(String::as_str)
            .eq([&*mirror.unwrap()[0]])
    );
    assert!(group.files.iter().all(|(path, configured)| {
        files
            .iter()
            .any(|rendered| rendered.path == **path && Some(rendered.content.text()) == configured.content)
    }));
    assert_eq!(
        node.kubelet.flags["node-labels"].split([',', '=']).count(),
        2 * (3 + group.labels.len())
    );
    assert_eq!(
        raw_lines("modules-load.d/bootstrap-agent.conf"),
        node.machine.host.modules
    );
    let sysctls = raw_lines("99-zz-bootstrap-agent.conf");
    assert!(
        sysctls.iter().map(|line| line.split_once(" = ").unwrap()).eq(node
            .machine
            .host
            .sysctls
            .iter()
            .map(|(k, v)| (&**k, &**v)))
    );
    assert!(
        node.machine
            .host
            .sysctls
            .keys()
            .all(|key| !key.contains("..") && !key.contains(['/', '*', '=', '#']))
    );

    // What is given adds to the defaults, at any depth.
    let includes = |found: &Value, given: &toml::Table| {
        let mut with_given = found.clone();
        agent_model::json::merge(&mut with_given, serde_json::json!(given));
        with_given == *found
    };
    assert!(includes(&documents(&text("kubelet/config.yaml"))[0], &group.kubelet));
    assert!(includes(
        &documents(&text("etcd/config.yaml"))[0],
        &config.etcd.values().next().unwrap().settings
    ));
    let containerd: toml::Table = text("containerd/config.toml").parse().unwrap();
    assert!(
        config
            .containerd
            .config
            .iter()
            .all(|(key, value)| containerd[key] == *value)
    );
    assert_eq!(
        serde_json::from_str::<Value>(&text(".conflist")).unwrap(),
        config.cni.conflist.as_ref().unwrap().json
    );
    let pod = &documents(&text("etcd-main.yaml"))[0]["spec"]["containers"][0];
    assert_eq!(pod["image"], node.etcd_clusters()[0].image);
    assert_eq!(
        container_word(&pod["command"][1]),
        "--config-file=/mnt/master-vol-01/etcd/config.yaml"
    );
    let [_, kubeadm, _] = &documents(&text("kubeadm.yaml"))[..] else {
        panic!("it has another number of documents")
    };
    let given = &config.control_plane;
    let components = [
        ("apiServer", &given.api_server_flags),
        ("controllerManager", &given.controller_manager_flags),
        ("scheduler", &given.scheduler_flags),
    ];
    for (component, flags) in components {
        // The `oidc-*` flags become a file.
        let (name, values) = flags.iter().find(|(name, _)| !name.starts_with("oidc-")).unwrap();
        let mut rendered = agent_model::json::items(&kubeadm[component]["extraArgs"]);
        let flag = rendered.find(|flag| flag["name"] == **name).unwrap();
        assert_eq!(container_word(&flag["value"]), values.0[0]);
    }

    let dns = node.network.dns.as_ref().unwrap();
    let of_members = node
        .etcd
        .slots()
        .into_iter()
        .flat_map(|it| it.slots.values().flatten())
        .map(|volume| &volume.record);
    for name in of_members
        .chain(&dns.node_record)
        .chain(dns.api_records.iter().map(|record| &record.name))
    {
        let is_label =
            |label: &str| !label.is_empty() && label.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
        assert!(name.is_within(&node.cluster) && name.split('.').all(is_label), "{name}");
    }
}

/// Puts hostile text in the place of each quoted key and value in turn.
#[test]
fn no_text_in_the_config_changes_what_a_file_means() {
    let (mut random, parts, mut accepted) = (fastrand::Rng::with_seed(1), Vec::from_iter(EVERY_KEY.split('"')), 0);
    for place in (1..parts.len()).step_by(2).flat_map(|place| [place; 40]) {
        let escaped: String = hostile(&mut random)
            .chars()
            .map(|it| format!("\\U{:08x}", u32::from(it)))
            .collect();
        let file = [&parts[..place], &[&escaped], &parts[place + 1..]].concat().join("\"");
        match native::load("cluster.toml", file.as_bytes()) {
            Err(problems) => assert!(problems.iter().all(|it| is_printable(&it.to_string())), "{problems:?}"),
            Ok(checked) => {
                let (node, files) = rendered(&checked.config, checked.config.groups.keys().next().unwrap()).unwrap();
                check_files(&checked.config, &node, &files);
                accepted += 1;
            }
        }
    }
    assert!(accepted > 300, "only {accepted} reached a writer");
}

#[test]
fn no_tag_record_or_log_line_reaches_a_terminal_as_it_is() {
    for seed in 0..12 {
        agent_sim::simulate(seed, async |world| {
            let text = hostile(&mut fastrand::Rng::with_seed(seed)) + "\x1b[2J\r\nbootstrap-agent: ready\u{9b}MARK";
            world.cloud(|cloud| {
                let (volume, name) = (cloud.volume_of("main", 'b'), example::record("etcd-a"));
                cloud
                    .ec2
                    .volume(&volume)
                    .tags
                    .insert("k8s.io/etcd/main".into(), format!("{text}/a,b,c"));
                cloud.route53.first_zone().set(&name, "TXT", &[&text]);
            });
            let node = world.member('a');
            node.machine(|machine| machine.service("containerd.service").crashes_with = Some(text.clone()));
            let status = node
                .until(secs(120), "both findings", |status| status.findings.len() == 2)
                .await;
            let console = Console::default().message(&status).unwrap();
            assert!(
                console.contains("MARK") && !console.contains("\nbootstrap-agent: ready"),
                "{console}"
            );
            let styles = [view::GOOD, view::BAD, view::CAUTION, view::QUIET].map(|style| style.to_string());
            let shown = styles
                .iter()
                .fold(view::status(&status), |it, style| it.replace(style, ""))
                .replace("\x1b[0m", "");
            assert!(
                shown.matches("MARK").count() >= 2 && shown.split('\n').chain(console.split('\n')).all(is_printable),
                "{shown}"
            );
        });
    }
}
