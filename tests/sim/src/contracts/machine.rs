//! The ports to the machine. All but `files` change it, so their real halves run only in a lab guest.

use super::soon;
use agent_ports::fault::{Kind, Step};
use agent_ports::{Secret, paths, *};

/// `directory` is empty.
pub async fn files(port: &dyn Files, directory: &str) {
    let at = |name: &str| format!("{directory}/{name}");
    let (path, [one, two]) = (at("a/b/file"), [Content::public("one"), Content::private("second")]);
    assert_eq!(
        (port.read(&path).await, port.list(&at("a")).await),
        (Ok(None), Ok(Vec::new()))
    );
    assert!(port.overwrite(&path, &one).await.is_err() && port.tail(&path).await.is_err());
    assert_eq!(port.write_if(&path, &one, Some(b"")).await, Ok(false));
    assert_eq!(port.write_if(&path, &one, None).await, Ok(true));
    assert_eq!(port.write_if(&path, &two, None).await, Ok(false));
    assert_eq!(port.read(&path).await, Ok(Some(one.clone())));
    assert_eq!(port.write_if(&path, &two, Some(b"one")).await, Ok(true));
    port.overwrite(&path, &one).await.unwrap();
    assert_eq!(
        port.read(&path).await,
        Ok(Some(Content::private("one"))),
        "it keeps its mode, and is cut to length"
    );
    assert_eq!(port.tail(&path).await.unwrap(), "one");
    assert!(
        port.read(&at("a/b")).await.is_err(),
        "an unreadable path is not an absent one"
    );

    port.write(&at("a/Z"), &one).await.unwrap();
    port.copy(&at("a/Z"), &at("scratch-1/copy")).await.unwrap();
    assert_eq!(port.list(&at("a")).await.unwrap(), ["Z", "b"]);
    assert_eq!(
        (port.walk(&at("a")).await, port.walk(&at("none")).await),
        (Ok(vec![at("a/Z"), path.clone()]), Ok(Vec::new()))
    );
    assert!(
        port.move_directory(&at("scratch-1"), &at("a")).await.is_err(),
        "it replaces no contents"
    );
    port.move_directory(&at("scratch-1"), &at("scratch-2")).await.unwrap();
    assert_eq!(
        port.read(&at("scratch-2/copy")).await,
        Ok(Some(Content::private("one")))
    );
    assert!(port.remove_scratch(&at("a")).await.is_err());
    for _ in 0..2 {
        port.remove_scratch(&at("scratch-2")).await.unwrap();
        port.remove(&path).await.unwrap();
    }
    assert_eq!(
        (port.read(&path).await, port.list(directory).await),
        (Ok(None), Ok(vec!["a".into()]))
    );
}

/// `base` serves [`archive`] as `archive`, and the text `program` as `program`. `directory` is empty.
pub async fn downloads(port: &dyn Downloads, files: &dyn Files, base: &str, directory: &str) {
    let at = |name: &str| format!("{directory}/{name}");
    assert!(port.fetch(&format!("{base}/none"), &at("none")).await.is_err());
    for name in ["archive", "program"] {
        port.fetch(&format!("{base}/{name}"), &at(name)).await.unwrap();
        port.unpack(&at(name), &at(&format!("in/{name}")), "given")
            .await
            .unwrap();
    }
    assert_eq!(
        port.sha256(&at("archive")).await,
        Ok(agent_model::text::sha256_hex(archive()))
    );
    let unpacked = [
        "archive",
        "in/archive/absolute",
        "in/archive/above",
        "in/archive/linked",
        "in/archive/plain",
        "in/program/given",
        "program",
    ];
    let mut unpacked = unpacked.map(at);
    unpacked.sort();
    assert_eq!(files.walk(directory).await.unwrap(), unpacked);
    assert_eq!(
        files.read(&at("in/program/given")).await,
        Ok(Some(Content::new("program", 0o755)))
    );

    assert_eq!(
        (port.entry(&at("bin/link")).await, port.entry(&at("program")).await),
        (Ok(Entry::Absent), Ok(Entry::Other))
    );
    for target in ["/no-such", "/other"] {
        port.link(&at("bin/link"), target).await.unwrap();
        assert_eq!(port.entry(&at("bin/link")).await, Ok(Entry::Link(target.into())));
    }
    files.remove(&at("bin/link")).await.unwrap();
    assert_eq!(port.entry(&at("bin/link")).await, Ok(Entry::Absent));
}

/// Its members try each way out of their directory.
pub fn archive() -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let members = [
        ("bin/plain", 0o4755),
        ("LICENSE", 0o644),
        ("../above", 0o755),
        ("/absolute", 0o755),
        ("up", 0),
        ("up/linked", 0o755),
    ];
    for (name, mode) in members {
        let mut header = tar::Header::new_old();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if mode == 0 {
            header.set_entry_type(tar::EntryType::Symlink);
            header.as_old_mut().linkname[..2].copy_from_slice(b"..");
        }
        header.set_mode(if mode == 0 { 0o777 } else { mode });
        header.set_size(0);
        header.set_cksum();
        archive.append(&header, &[][..]).unwrap();
    }
    crate::inputs::gzip(&archive.into_inner().unwrap())
}

pub async fn host(port: &dyn Host) {
    assert_eq!(port.agent_build().await.unwrap(), port.agent_build().await.unwrap());
    assert_eq!(port.link_mtu(&port.interface().await.unwrap()).await, Ok(Some(9001)));
    assert_eq!(port.link_mtu("no-such").await, Ok(None));
    assert!(port.set_link_mtu("no-such", 1500).await.is_err());
    assert_ne!(port.random().await, port.random().await);
    let Resources { cpus, memory_mib } = port.resources().await.unwrap();
    assert!(
        cpus > 0 && memory_mib % 128 == 0 && port.mtu().await == Ok(9001) && port.has_cgroup_v2().await == Ok(true)
    );
    assert!(port.load_module("no_such").await.is_err() && port.has_module("no_such").await == Ok(false));
    for _ in 0..2 {
        port.load_module("br_netfilter").await.unwrap();
    }
    assert_eq!(port.has_module("br_netfilter").await, Ok(true));
    for value in ["0", "1"] {
        port.set_sysctl("net.bridge.bridge-nf-call-iptables", value)
            .await
            .unwrap();
        assert_eq!(
            port.sysctl("net.bridge.bridge-nf-call-iptables").await,
            Ok(Some(format!("{value}\n")))
        );
    }
    assert!(port.sysctl("no.such").await == Ok(None) && port.set_sysctl("no.such", "1").await.is_err());
    assert!(port.swaps().await == Ok(Vec::new()) && port.swap_off("/no-such").await.is_err());
    assert_eq!(
        port.version_of("kubelet").await.unwrap().unwrap().trim(),
        "Kubernetes v1.34.3"
    );
    assert!(
        port.cni_versions("/opt/cni/bin/bridge")
            .await
            .unwrap()
            .unwrap()
            .contains(&"1.0.0".into())
    );
    for (program, exists) in [
        ("kubelet", true),
        ("/opt/cni/bin/loopback", true),
        ("no-such", false),
        ("/opt", false),
    ] {
        assert_eq!(port.has_program(program).await, Ok(exists), "{program}");
    }
    assert_eq!(
        (port.version_of("no-such").await, port.cni_versions("/no-such").await),
        (Ok(None), Ok(None))
    );
    let range = "198.51.100.0/24".parse().unwrap();
    assert_eq!(port.keeps_sources(range).await, Ok(false));
    port.keep_sources(range).await.unwrap();
    assert_eq!(port.keeps_sources(range).await, Ok(true));
    port.stop_keeping_sources(range).await.unwrap();
    assert!(port.keeps_sources(range).await == Ok(false) && port.stop_keeping_sources(range).await.is_err());
}

/// The disk with this serial is blank, or about to appear.
pub async fn disks(port: &dyn Disks, serial: &str) {
    let has_serial = |disk: &Disk| disk.serial.as_deref() == Some(serial);
    let disk = &soon("the hot-plug", async || {
        port.list().await.unwrap().into_iter().find(has_serial)
    })
    .await;
    let (blank, path) = (
        soon("a readable disk", async || port.probe(disk).await.ok()).await,
        "/mnt/contract",
    );
    assert_eq!(
        (&blank, port.driverless_controllers().await),
        (&Probe::default(), Ok(Vec::new()))
    );
    assert_eq!(
        (port.follow(&disk.to_string()).await, port.follow("/dev/no-such").await),
        (Ok(Some(disk.name.clone())), Ok(None))
    );
    assert!(port.mount(disk, Filesystem::Ext4, path).await.is_err() && port.root_entries(disk).await.is_err());

    let format = Format {
        filesystem: Filesystem::Ext4,
        uuid: uuid::Uuid::from_u128(7),
        label: "ba1-contract".into(),
    };
    let another = Disk {
        serial: Some("vol0another".into()),
        ..disk.clone()
    };
    assert!(port.probe(&another).await.is_err() && port.format(&another, &blank, &format).await.is_err());
    port.format(disk, &blank, &format).await.unwrap();
    assert!(
        port.format(disk, &blank, &format).await.is_err(),
        "it no longer looks as it was seen"
    );
    let made = Signature {
        kind: "ext4".into(),
        uuid: Some(format.uuid),
        label: Some(format.label),
    };
    let remains = vec![Signature {
        label: None,
        ..made.clone()
    }];
    assert_eq!(
        port.probe(disk).await,
        Ok(Probe {
            signature: Some(made),
            remains,
            ..blank
        })
    );
    assert_eq!(port.root_entries(disk).await.unwrap(), ["lost+found"]);
    assert_eq!(port.check(disk, Filesystem::Ext4).await, Ok(Checked::Sound));

    let mounted = async || {
        port.mounts()
            .await
            .unwrap()
            .into_iter()
            .find(|mount| mount.path == path)
    };
    port.mount(disk, Filesystem::Ext4, path).await.unwrap();
    let mount = Mount {
        path: path.into(),
        source: disk.to_string(),
        number: disk.number.clone(),
        read_only: false,
    };
    assert_eq!((mounted().await, port.is_in_use(disk).await), (Some(mount), Ok(true)));
    assert!(port.probe(disk).await.is_err(), "a disk in use is not examined");
    assert_eq!(port.mounted_as(disk).await, Ok(Some(Filesystem::Ext4)));
    assert_eq!(port.is_shut_down(path).await, Ok(false));
    let usage = port.usage("/").await.unwrap().unwrap();
    assert!(usage.bytes.used > 0 && usage.inodes.available > 0, "{usage:?}");
    let space = port.space(disk, path).await.unwrap();
    assert!(
        space.filesystem == space.disk && space.used < space.available && space.available <= space.disk,
        "{space:?}"
    );
    assert!(port.grow(disk, path).await.is_ok() && port.space(disk, "/").await.is_err());
    assert_eq!(port.instance_store().await, Ok(Vec::new()));
    port.unmount(path).await.unwrap();
    assert_eq!((mounted().await, port.is_in_use(disk).await), (None, Ok(false)));
    assert_eq!(port.mounted_as(disk).await, Ok(None));
    assert!(port.unmount(path).await.is_err());
}

/// There is no `kubelet.service`. One that only sleeps is made, and masked in the end.
pub async fn systemd(port: &dyn Systemd, files: &dyn Files) {
    const NAME: &str = "kubelet.service";
    let write = async |text: &str| {
        files
            .write(&format!("/etc/systemd/system/{NAME}"), &Content::public(text))
            .await
    };
    let text = |inputs| {
        format!(
            "[Service]\nType=exec\nExecStart=sleep 9999\nEnvironment={INPUTS_VARIABLE}={inputs}\n[Install]\nWantedBy=multi-user.target\n"
        )
    };
    let unit = async || port.unit(NAME).await.unwrap();
    let states = async || {
        let Unit {
            load_state,
            file_state,
            active_state,
            sub_state,
            ..
        } = unit().await;
        format!("{load_state} {file_state} {active_state} {sub_state}")
    };
    let inputs = async || {
        let Unit {
            needs_reload,
            loaded_inputs,
            process,
            ..
        } = unit().await;
        format!(
            "{needs_reload} {} {}",
            loaded_inputs.unwrap(),
            process.unwrap().inputs.unwrap()
        )
    };
    let run = async |verb| {
        assert!(matches!(
            port.run(verb, NAME).await.unwrap().as_deref(),
            None | Some("done")
        ));
        soon("the job's end", async || (!unit().await.has_job).then_some(())).await;
    };
    assert_eq!(states().await, "not-found  inactive dead");
    assert!(port.run(Verb::Start, NAME).await.is_err() && port.enable(NAME).await.is_err());

    write(&text("one")).await.unwrap();
    assert_eq!(
        states().await,
        "loaded disabled inactive dead",
        "a new unit needs no reload"
    );
    run(Verb::Start).await;
    assert_eq!(inputs().await, "false one one");
    write(&text("two")).await.unwrap();
    assert_eq!(inputs().await, "true one one");
    run(Verb::Restart).await;
    assert_eq!(inputs().await, "true one one", "a restart does not reload");
    port.reload().await.unwrap();
    run(Verb::Start).await;
    assert_eq!(inputs().await, "false two one", "neither a reload nor a start restarts");
    run(Verb::Restart).await;
    assert_eq!(inputs().await, "false two two");
    port.enable_on_disk(NAME).await.unwrap();
    assert_eq!(states().await, "loaded enabled active running");
    assert_eq!(inputs().await, "false two two", "systemd has not been told");
    port.disable(NAME).await.unwrap();
    port.enable(NAME).await.unwrap();
    assert_eq!(states().await, "loaded enabled active running");
    assert_eq!(inputs().await, "true two two");
    run(Verb::Stop).await;
    assert_eq!(
        (states().await.as_str(), unit().await.process),
        ("loaded enabled inactive dead", None)
    );
    port.disable(NAME).await.unwrap();
    assert_eq!(states().await, "loaded disabled inactive dead");
    port.enable(NAME).await.unwrap();
    assert!(port.jobs().await.unwrap().iter().all(|job| job.unit != NAME));

    // It is masked while it is enabled.
    write("").await.unwrap();
    port.reload().await.unwrap();
    assert_eq!(states().await, "masked masked inactive dead");
    assert!(port.run(Verb::Start, NAME).await.is_err());
}

/// containerd runs and kubelet does not. `api` has a join token, and its name leads to `address`.
pub async fn network(port: &dyn Network, api: &ApiAccess, address: &str) {
    let name = api.endpoint.split(['/', ':']).nth(3).unwrap();
    let found = port.query(None, name, "A").await.unwrap();
    assert_eq!(
        Vec::from_iter(found.records.iter().map(|it| (&*it.name, &*it.kind, &*it.value))),
        [(name, "A", address)]
    );
    let missing = port.query(None, &format!("no-such.{name}"), "A").await.unwrap();
    assert_eq!(
        (missing.failure, missing.records, &*missing.authority[0].kind),
        (None, Vec::new(), "SOA")
    );

    let runtime = soon("an answer over CRI", async || {
        port.runtime_status(paths::CONTAINERD_SOCKET).await.ok()
    })
    .await;
    assert!(
        runtime.runtime_ready
            && runtime.config["containerd"]["runtimes"]["runc"]["options"]["SystemdCgroup"].is_boolean()
    );
    for pod in port.pods(paths::CONTAINERD_SOCKET).await.unwrap() {
        port.remove_pod(paths::CONTAINERD_SOCKET, &pod.id, crate::secs(1))
            .await
            .unwrap();
    }
    assert_eq!(port.pods(paths::CONTAINERD_SOCKET).await, Ok(Vec::new()));
    let image = "127.0.0.1:1/no-such:1";
    assert_eq!(port.has_image(paths::CONTAINERD_SOCKET, image).await, Ok(false));
    assert!(port.pull_image(paths::CONTAINERD_SOCKET, image, None).await.is_err());
    let refused = port.get("http://127.0.0.1:10248/healthz").await.unwrap_err();
    assert_eq!(
        refused.kind,
        Kind::Unreachable {
            host: "127.0.0.1".into(),
            step: Step::Tcp
        }
    );

    let wrong = ApiAccess {
        credential: Credential::Token(Secret::new("wrong1.0000000000000000")),
        ..api.clone()
    };
    let anonymous = ApiAccess {
        credential: Credential::Anonymous,
        ..api.clone()
    };
    let asked = [
        (api, "/version", 200),
        (api, "/api/v1/namespaces/kube-system/secrets", 403),
        (&wrong, "/version", 401),
        (&anonymous, "/version", 200),
    ];
    for (access, path, status) in asked {
        assert_eq!(
            port.api(access, path, Request::Get).await.unwrap().status,
            status,
            "{path}"
        );
    }
}
