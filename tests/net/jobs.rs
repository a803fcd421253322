//! MPI and OpenSHMEM jobs under real launchers, on two hosts with two ranks each.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use halyard_tests::{
    Mpi, Report, Run, Scratch, Stats, compile, halyard, repository, require, skip, slurm_obstacle,
    staged,
};
use nix::sys::resource::{Resource, setrlimit};

use crate::hosts::{Host, isolated};

/// Where a rank counts its traffic within its host, and with the other host.
const MESSAGES: [&str; 2] = ["/backends/shm", "/backends/tcp"];
const ONE_SIDED: [&str; 2] = ["/one_sided/mapped", "/one_sided/served"];

/// Two hosts as a site has them: two cables, a bridge with the same address on each, and little
/// memory that may be locked.
struct Cluster {
    hosts: [Host; 2],
    /// Where `agent.sh` finds the hosts, and the launcher keeps its files.
    home: Scratch,
}

impl Cluster {
    fn new() -> Self {
        let (hosts, home) = (Host::pair(), Scratch::new());
        hosts[0].join(&hosts[1], "rail1", "198.51.100.{}/24");
        for (host, name) in hosts.iter().zip(["near", "far"]) {
            host.run("ip link add docker0 up type veth peer name container");
            host.run("ip link set container up");
            host.run("ip address add 172.17.0.1/16 dev docker0");
            symlink(host.path(), home.join(name)).unwrap();
        }
        setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 64 << 10).unwrap();
        Self { hosts, home }
    }

    /// The arguments with which `mpi`'s launcher starts the four ranks.
    fn options(mpi: Mpi) -> Vec<String> {
        let agent = repository("tests/net/agent.sh").display().to_string();
        let options = match mpi.is_open_mpi() {
            // It would forward a SIGCONT to daemons that are still starting, and then exit with 0.
            true => {
                "-n 4 --host near:2,far:2 --bind-to none --mca oob_tcp_if_include rail0 \
                 --mca ess_base_forward_signals none --mca plm_rsh_no_tree_spawn 1 \
                 --mca plm_rsh_agent"
            }
            false => "-n 4 -hosts near:2,far:2 -localhost 192.0.2.1 -launcher ssh -launcher-exec",
        };
        options.split(' ').map(String::from).chain([agent]).collect()
    }

    /// Runs `command`, which starts a launcher of `mpi`, on the first host.
    fn run(&self, mpi: Mpi, command: &mut Command) -> Report {
        let stats = self.home.join("stats");
        mpi.activate(command).env("TMPDIR", &*self.home).env("HALYARD_STATS", &stats);
        let output = self.hosts[0].enter(|| command.run()).succeeded();
        assert!(stats.exists(), "no rank left its counters: {output}");
        let stats = Stats::read(&stats);
        assert!(
            !output.complaints().contains("halyard "),
            "a healthy run prints nothing: {output}"
        );
        Report { output, stats }
    }
}

/// Panics unless four ranks have each moved bytes by both of these paths.
#[track_caller]
fn assert_each_rank_has(stats: &Stats, paths: [&str; 2]) {
    assert_eq!(stats.0.len(), 4);
    for rank in &stats.0 {
        let counted = |path| {
            let count = |name| rank.pointer(&format!("{path}/{name}"))?.as_u64();
            ["bytes", "bytes_sent", "bytes_received"].into_iter().any(|name| count(name) > Some(0))
        };
        assert!(paths.into_iter().all(counted), "{rank:#}");
    }
}

fn mpi_job_mixes_shm_and_tcp(mpi: Mpi) {
    let (cluster, mut command) = (Cluster::new(), halyard());
    command.args(["exec", "--"]).arg(mpi.tool("mpiexec")).args(Cluster::options(mpi));
    let stats = cluster.run(mpi, command.arg(mpi.compile("tools/tour.c"))).stats;
    assert_each_rank_has(&stats, MESSAGES);
    // Of the ring's four hops, two stay on a host.
    assert!(stats.bytes_sent("shm") > 40 << 20 && stats.bytes_sent("tcp") > 40 << 20, "{stats:?}");
    assert!(["rail0", "rail1"].iter().all(|rail| cluster.hosts[0].bytes_sent(rail) > 1 << 20));
}

#[test]
fn open_mpi_job_uses_shm_within_a_host_and_both_rails_between() {
    require!(Mpi::OpenMpi4);
    isolated(|| mpi_job_mixes_shm_and_tcp(Mpi::OpenMpi4));
}

#[test]
fn mpich_job_uses_shm_within_a_host_and_both_rails_between() {
    require!(Mpi::Mpich);
    isolated(|| mpi_job_mixes_shm_and_tcp(Mpi::Mpich));
}

#[test]
fn open_mpi_windows_span_hosts() {
    let mpi = Mpi::OpenMpi4;
    require!(mpi);
    isolated(|| {
        let mut command = halyard();
        command.args(["exec", "--"]).arg(mpi.tool("mpiexec")).args(Cluster::options(mpi));
        let stats =
            Cluster::new().run(mpi, command.arg(mpi.compile("tests/mpi/pml/windows.c"))).stats;
        assert_each_rank_has(&stats, MESSAGES);
    });
}

#[test]
fn psm2_job_uses_shm_within_a_host_and_tcp_between() {
    let mpi = Mpi::OpenMpi4;
    require!(mpi);
    if !cfg!(target_arch = "x86_64") {
        skip!("Open MPI has PSM2 only on x86-64");
    }
    isolated(|| {
        // The other host's shell reads the command's path.
        let tree = Scratch::new();
        let prefix = tree.join("Ann's  tools (old)");
        fs::create_dir_all(prefix.join("bin")).unwrap();
        fs::copy(staged("bin/halyard"), prefix.join("bin/halyard")).unwrap();
        symlink(staged("lib"), prefix.join("lib")).unwrap();
        let mut command = Command::new(prefix.join("bin/halyard"));
        // An id has room for one address, and nothing here marks the bridge's as the wrong one.
        command.env("HALYARD_TCP_INTERFACES", "rail*");
        command.args(["exec", "--via", "psm2", "--"]).arg(mpi.tool("mpiexec"));
        command.args(Cluster::options(mpi)).arg(mpi.compile("tools/tour.c"));
        assert_each_rank_has(&Cluster::new().run(mpi, &mut command).stats, MESSAGES);
    });
}

fn exchange() -> PathBuf {
    compile(Command::new(staged("bin/halyard-oshcc")), "tests/net/exchange.c", &["-Wpedantic"])
}

#[test]
fn openshmem_job_maps_within_a_host_and_uses_tcp_between() {
    require!(Mpi::OpenMpi4);
    isolated(|| {
        let (cluster, mpi) = (Cluster::new(), Mpi::OpenMpi4);
        let mut command = Command::new(mpi.tool("mpiexec"));
        command.args(Cluster::options(mpi)).args(["-x", "HALYARD_STATS"]);
        command.arg(exchange());
        let Report { output, stats } = cluster.run(mpi, &mut command);
        assert_eq!(output.stdout.matches("shares memory with 2 of 4").count(), 4, "{output}");
        assert_each_rank_has(&stats, ONE_SIDED);
        let cabled = ["rail0", "rail1"].map(|rail| cluster.hosts[0].bytes_sent(rail));
        assert!(cabled.iter().sum::<u64>() > 8 << 20, "{cabled:?}");
    });
}

#[test]
fn srun_starts_mpi_and_openshmem_jobs_on_two_nodes() {
    let mpi = Mpi::OpenMpi4;
    require!(mpi);
    if let Some(obstacle) = slurm_obstacle() {
        skip!("{obstacle}");
    }
    let variables = halyard().arg("env").arg("--mpi").arg(mpi.prefix()).run().succeeded().stdout;
    for (program, paths) in [(mpi.compile("tools/tour.c"), MESSAGES), (exchange(), ONE_SIDED)] {
        let (home, mut script) = (Scratch::new(), Command::new("sh"));
        script.args(["-c", &format!("{variables}exec \"$@\""), "sh"]);
        script.arg(repository("tests/shmem/slurm.sh")).arg(&*home);
        script.args(["--nodes=2", "--ntasks-per-node=2", "--mpi=pmix"]).arg(program);
        script.env("HALYARD_STATS", &*home).run().succeeded();
        assert_each_rank_has(&Stats::read(&home), paths);
    }
}
