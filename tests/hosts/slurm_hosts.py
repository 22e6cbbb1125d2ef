"""Real Slurm on test hosts. The first is also the login node."""

import subprocess

from harness import clean_environment, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=a({a.address})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/linear
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={a.scratch}/state
SlurmdSpoolDir={a.scratch}/spool
SlurmctldLogFile={logs}/controller.log
SlurmdLogFile={logs}/%n.log
{nodes}
PartitionName=main Nodes=ALL Default=YES
PartitionName=closed Nodes=ALL State=DOWN
"""


class Slurm:
    def __init__(self, network, folder, names="ab"):
        self.hosts = {name: network.add_host(name) for name in names}
        self.a, self.b = self.hosts["a"], self.hosts["b"]
        nodes = "\n".join(
            f"NodeName={host.name} NodeAddr={host.address} CPUs=2" for host in self.hosts.values()
        )
        (folder / "slurm.conf").write_text(CONFIGURATION.format(a=self.a, nodes=nodes, logs=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # unused, and needs no systemd to load
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        for host, daemon in ((self.a, "slurmctld"), *((host, "slurmd") for host in self.hosts.values())):
            subprocess.run(
                [*host.prefix, f"/usr/sbin/{daemon}"], env=clean_environment() | self.env, check=True
            )
        wait_until(
            lambda: self.tool("sinfo -h -p main -o '%D %t' || true") == f"{len(names)} idle\n", "Slurm is up"
        )

    def tool(self, command):
        return self.a.run(f"export SLURM_CONF={self.env['SLURM_CONF']}; {command}")
