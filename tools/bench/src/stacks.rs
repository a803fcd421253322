//! The table of stacks: each library under test, with the settings that it runs best with.

use std::process::Command;

use halyard_config::Settings;
use halyard_tests::Mpi::{Intel, Mpich, OpenMpi4, OpenMpi5};
use halyard_tests::Via::{Ofi, Pml, Stock};
use halyard_tests::{Job, Mpi, Via, compile, halyard, repository, staged};

use crate::foreign;
use crate::runner::{Runner, Served};

const VADER: &str = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader";
const SM: &str = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm";
const UCX: &str =
    "OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any UCX_TLS=self,sm";
const TCP: &str = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo";
/// Its network layer is idle here, and this keeps that from polling sockets.
const MPICH: &str = "UCX_TLS=self,sm";
const INTEL: &str = "I_MPI_FABRICS=shm";
const OSHMEM: &str = "UCX_TLS=self,sm";

#[rustfmt::skip]
pub fn all() -> Vec<Stack> {
    let mpi = |name, title, mpi, via| Stack::new(name, title, Some((mpi, via)), mpi_benchmark);
    let floor = |name, title, start| Stack::new(name, title, None, start);
    let netpipe = |name, title, mpi, via| Stack::new(name, title, Some((mpi, via)), foreign::netpipe);
    let oshmem = |name, title| Stack::new(name, title, Some((OpenMpi5, Stock)), open_mpi_shmem).with(OSHMEM);
    let imb = |name, title, via| Stack::new(name, title, Some((Intel, via)), foreign::imb);
    vec![
        mpi("pml", "Halyard pml", OpenMpi4, Pml),
        mpi("pml-shm", "Halyard pml, only self and shm", OpenMpi4, Pml).with("HALYARD_BACKENDS=self,shm"),
        mpi("pml-tcp", "Halyard pml, tcp", OpenMpi4, Pml).with("HALYARD_BACKENDS=self,tcp HALYARD_TCP_INTERFACES=lo"),
        mpi("ofi", "Halyard, Open MPI 5", OpenMpi5, Ofi),
        mpi("ofi-mpich", "Halyard, MPICH", Mpich, Ofi),
        mpi("ofi-intel", "Halyard, Intel MPI", Intel, Ofi),
        Stack::new("api", "Halyard, Rust API", None, foreign::halyard_bench),
        Stack::new("psm2", "Halyard libpsm2", None, halyard_psm2),
        Stack::new("shmem", "Halyard OpenSHMEM", None, halyard_shmem),

        mpi("vader", "Open MPI 4.1 vader", OpenMpi4, Stock).with(VADER),
        mpi("sm", "Open MPI 5 sm", OpenMpi5, Stock).with(SM),
        mpi("sm-copy", "Open MPI 5 sm, two copies", OpenMpi5, Stock).with(SM).with("OMPI_MCA_smsc=^cma"),
        mpi("ucx", "UCX", OpenMpi5, Stock).with(UCX),
        mpi("ucx-copy", "UCX, two copies", OpenMpi5, Stock).with(UCX).with("UCX_TLS=self,mm"),
        mpi("mpich", "MPICH", Mpich, Stock).with(MPICH),
        mpi("mpich-copy", "MPICH, two copies", Mpich, Stock).with(MPICH).with("MPIR_CVAR_CH4_CMA_ENABLE=0"),
        mpi("intel", "Intel MPI", Intel, Stock).with(INTEL),
        mpi("tcp", "Open MPI 4.1 tcp", OpenMpi4, Stock).with(TCP),
        mpi("tcp5", "Open MPI 5 tcp", OpenMpi5, Stock).with(TCP),
        oshmem("oshmem", "Open MPI 5 OpenSHMEM"),
        oshmem("oshmem-basic", "Open MPI 5 OpenSHMEM, own collectives").with("OMPI_MCA_scoll=basic"),
        oshmem("oshmem-copy", "Open MPI 5 OpenSHMEM, no attach").with("UCX_TLS=self,sysv,posix"),
        Stack::new("real-psm2", "PSM2", None, real_psm2),
        Stack::new("real-psm2-copy", "PSM2, two copies", None, real_psm2).with("PSM2_KASSIST_MODE=none"),
        Stack::new("perftest", "ucx_perftest", Some((OpenMpi5, Stock)), foreign::ucx_perftest)
            .with("UCX_TLS=self,sm"),

        floor("bare-one-line", "bare handoff, one line", |_| bare("one-line")),
        floor("bare-two-lines", "bare handoff, two lines", |_| bare("two-lines")),
        floor("bare-attach", "bare attach from both ends", |_| bare("attach")),
        floor("bare-ring", "bare ring", |_| bare("ring")),
        floor("bare-streaming", "bare ring, streaming stores", |_| bare("streaming-ring")),
        floor("bare-string", "bare ring, rep movsb", |_| bare("string-ring")),

        netpipe("netpipe-pml", "NetPIPE, Halyard pml", OpenMpi4, Pml),
        netpipe("netpipe-vader", "Open MPI 4.1 vader", OpenMpi4, Stock).with(VADER),
        netpipe("netpipe-ucx", "UCX", OpenMpi5, Stock).with(UCX),
        imb("imb-ofi", "IMB, Halyard, Intel MPI", Ofi),
        imb("imb-intel", "Intel MPI", Stock).with(INTEL),
    ]
}

/// A library, its settings, and the program that measures it.
#[derive(Clone)]
pub struct Stack {
    pub name: String,
    pub title: String,
    /// The MPI that it needs, and what carries that MPI's messages.
    pub mpi: Option<(Mpi, Via)>,
    pub environment: Vec<(String, String)>,
    pub start: Start,
}

type Start = fn(&Stack) -> Box<dyn Runner>;

/// The stack called `name`, which may end in `+SETTING=VALUE` any number of times.
pub fn named(name: &str) -> Result<Stack, String> {
    let mut parts = name.split('+');
    let base = parts.next().unwrap_or_default();
    let stack = all().into_iter().find(|stack| stack.name == base);
    let mut stack = stack.ok_or_else(|| format!("no stack {base:?}; --list shows them"))?;
    for change in parts {
        let (setting, value) = change.split_once('=').ok_or("expected NAME+SETTING=VALUE")?;
        let is_halyard = stack.title.contains("Halyard") && !setting.starts_with("OMPI_");
        let variable = if is_halyard {
            Settings::default().set(setting, value).map_err(|error| error.to_string())?;
            format!("HALYARD_{}", setting.to_uppercase().trim_start_matches("HALYARD_"))
        } else {
            setting.into()
        };
        stack.environment.push((variable, value.into()));
        stack.title = format!("{}, {change}", stack.title);
    }
    Ok(Stack { name: name.into(), ..stack })
}

impl Stack {
    fn new(name: &str, title: &str, mpi: Option<(Mpi, Via)>, start: Start) -> Self {
        Self { name: name.into(), title: title.into(), mpi, environment: Vec::new(), start }
    }

    /// Adds variables, as `NAME=VALUE NAME=VALUE`.
    fn with(mut self, variables: &str) -> Self {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        self.environment.extend(pairs.map(|(name, value)| (name.into(), value.into())));
        self
    }

    /// Two ranks of this stack's MPI, each bound to a core.
    pub fn job(&self) -> Job {
        let (mpi, via) = self.mpi.expect("the stack has an MPI");
        let job = match mpi {
            Intel => mpi.job(via, 2).env("I_MPI_PIN_PROCESSOR_LIST", "allcores"),
            _ => mpi.job(via, 2).options(&["--bind-to", "core"]),
        };
        self.environment.iter().fold(job, |job, (name, value)| job.env(name, value))
    }

    /// The backend whose counters must show the traffic, if this is Halyard under an MPI.
    pub fn backend(&self) -> Option<&'static str> {
        let is_tcp = self.name.contains("tcp");
        self.mpi.filter(|(_, via)| *via != Stock).map(|_| if is_tcp { "tcp" } else { "shm" })
    }
}

/// The harness, to compile along with each benchmark.
fn harness() -> String {
    repository("tools/bench/harness.c").display().to_string()
}

fn mpi_benchmark(stack: &Stack) -> Box<dyn Runner> {
    let program = stack.mpi.unwrap().0.compile_with("tools/bench/mpi.c", &[&harness()]);
    Served::on_mpi(stack, &program)
}

/// It is linked with Halyard, so no counters need show that, and keeping them would slow it.
fn halyard_shmem(stack: &Stack) -> Box<dyn Runner> {
    let compiler = Command::new(staged("bin/halyard-oshcc"));
    let program = compile(compiler, "tools/bench/shmem.c", &[harness()]);
    let mut command = halyard();
    Served::alone(command.envs(stack.environment.clone()).args(["run", "-n", "2"]).arg(program))
}

/// Its `oshrun` is another name for its `mpiexec`.
fn open_mpi_shmem(stack: &Stack) -> Box<dyn Runner> {
    let search = format!("-Wl,-rpath-link,{}/lib", OpenMpi5.prefix().display());
    let program = compile(OpenMpi5.compiler("oshcc"), "tools/bench/shmem.c", &[harness(), search]);
    Served::on_mpi(stack, &program)
}

/// One binary for both libraries.
fn psm2_benchmark(stack: &Stack, start: &[&str]) -> Command {
    let program = compile(Command::new("cc"), "tools/bench/psm2.c", &[&harness(), "-lpsm2"]);
    let mut command = halyard();
    command.envs(stack.environment.clone()).args(start).arg(program);
    command
}

fn halyard_psm2(stack: &Stack) -> Box<dyn Runner> {
    Served::start(&mut psm2_benchmark(stack, &["exec", "--via", "psm2"]), Some("shm"))
}

fn real_psm2(stack: &Stack) -> Box<dyn Runner> {
    Served::alone(psm2_benchmark(stack, &["with-adapter"]).env("PSM2_DEVICES", "self,shm"))
}

fn bare(method: &str) -> Box<dyn Runner> {
    let program = compile(Command::new("cc"), "tools/bench/floor.c", &[harness()]);
    Served::alone(Command::new(program).arg(method))
}
