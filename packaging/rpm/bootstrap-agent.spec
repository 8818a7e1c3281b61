# The tree is staged already, with a stripped binary and gzipped pages.
%global __os_install_post %{nil}
%global _build_id_links none
%global debug_package %{nil}

Name: bootstrap-agent
Version: %{agent_version}
Release: 1
Summary: Turns an EC2 instance into a Kubernetes node
License: Apache-2.0
AutoReqProv: no
Requires: glibc >= 2.34, libgcc, systemd, dbus, util-linux, kmod, e2fsprogs, ca-certificates
Suggests: mdadm, xfsprogs

%description
Fetches the cluster's config from S3, attaches and mounts etcd's EBS volumes,
configures containerd, CNI and kubelet, and publishes the node's DNS records.
When a node cannot join, "agent status" names the cause and the fix.

%install
cp -a %{tree}/. %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%post
# The unit is not started here: an image build must not begin to join a cluster.
# Enabled in the image, it needs nothing of cloud-init, which does not repeat a step that a power cut has undone.
if [ "$1" = 1 ]; then systemctl enable bootstrap-agent.service || :; fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  systemctl try-restart bootstrap-agent.service || :
fi

%preun
if [ "$1" = 0 ]; then
  if [ -d /run/systemd/system ]; then systemctl stop bootstrap-agent-leave.service bootstrap-agent.service || :; fi
  systemctl disable bootstrap-agent.service || :
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

%files
%defattr(-,root,root)
/usr/bin/agent
/usr/lib/systemd/system/bootstrap-agent*.service
/usr/lib/systemd/system/cloud-init-local.service.d
%config(noreplace) /etc/default/bootstrap-agent
/usr/share/bootstrap-agent
/usr/share/bash-completion/completions/agent
/usr/share/fish/vendor_completions.d/agent.fish
/usr/share/zsh/site-functions/_agent
%doc /usr/share/doc/bootstrap-agent
%doc /usr/share/man/man1/agent*.1.gz
%license /usr/share/licenses/bootstrap-agent
