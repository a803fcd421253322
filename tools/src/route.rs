//! The environment that makes each MPI send its messages through Halyard.
//!
//! Left alone, most MPIs keep their own transports even when Halyard is offered, and say nothing.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::mpi::{Family, Mpi};

/// Open MPI 4's one-sided components. Debian turns off `pt2pt`, without which no window spans
/// machines. `rdma` crashes in a compare-and-swap on a window that `sm` would serve, so it goes second.
const WINDOWS: [(&str, &str); 2] = [("OMPI_MCA_osc", "^ucx"), ("OMPI_MCA_osc_rdma_priority", "90")];

/// A way into an MPI.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Via {
    /// The native Open MPI component, which is fastest
    Pml,
    /// The libfabric provider, which serves every MPI
    Ofi,
    /// Halyard's libpsm2, for PSM2 programs and the MPIs that were built for it
    Psm2,
}

/// The options that `exec` and `env` share.
#[derive(clap::Args)]
pub struct Choice {
    /// The way into the MPI [default: the fastest that it allows]
    #[arg(long, ignore_case = true)]
    pub via: Option<Via>,
    /// The MPI's prefix or launcher [default: the launcher given, else the first on PATH]
    #[arg(long, value_name = "PREFIX")]
    mpi: Option<PathBuf>,
}

/// How one MPI reaches Halyard.
pub struct Route {
    /// A PSM2 program needs none.
    pub mpi: Option<Mpi>,
    /// The way in, for people.
    pub through: &'static str,
    pub variables: Vec<(&'static str, String)>,
}

impl Choice {
    /// The route for the chosen MPI, or else for that of `launcher`.
    pub fn route(&self, launcher: Option<&Path>) -> Result<Route> {
        let (place, libraries) = (self.mpi.as_deref().or(launcher), libraries()?);
        if self.via == Some(Via::Psm2) {
            let mpi = place.map(|place| Mpi::find(Some(place))).transpose()?;
            return Ok(Route { mpi, through: "libpsm2", variables: psm2(&libraries)? });
        }
        let mpi = Mpi::find(place)?;
        if self.via != Some(Via::Ofi) {
            match component(&mpi, &libraries) {
                Ok(variables) => {
                    return Ok(Route { mpi: Some(mpi), through: "pml component", variables });
                }
                Err(cause) if self.via.is_some() => return Err(cause),
                Err(cause) => halyard_config::info!("{cause}"),
            }
        }
        let variables = provider(&mpi, &libraries)?;
        Ok(Route { mpi: Some(mpi), through: "libfabric provider", variables })
    }
}

/// `lib/halyard` in the tree that holds this program, wherever that has been moved.
fn libraries() -> Result<PathBuf> {
    let program = env::current_exe().context("cannot find the halyard command's own path")?;
    let tree = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    ensure!(
        tree.to_str().is_some_and(|text| !text.contains(':')),
        "a search path cannot hold {tree:?}; move Halyard to a path of UTF-8 text with no colon"
    );
    Ok(tree.join("lib/halyard"))
}

/// The search path `name` with `first` at its front. If it is unset, `usual` follows.
fn prepend(name: &'static str, first: &Path, usual: &str) -> Result<(&'static str, String)> {
    let (first, rest) = (first.display().to_string(), env::var_os(name).unwrap_or(usual.into()));
    let rest = rest.to_str().with_context(|| format!("{name}: {rest:?} is not UTF-8 text"))?;
    let rest = rest.split(':').filter(|entry| !entry.is_empty() && *entry != first);
    Ok((name, [first.as_str()].into_iter().chain(rest).collect::<Vec<_>>().join(":")))
}

/// The variables that select Halyard, and those that only suit it and yield to the user's own.
fn settings(
    required: &[(&'static str, &str)],
    suggested: &[(&'static str, &str)],
) -> Vec<(&'static str, String)> {
    let required = required.iter().map(|&(name, value)| (name, value.into()));
    let keep = |&(name, value): &(_, &str)| (name, env::var(name).unwrap_or(value.into()));
    required.chain(suggested.iter().map(keep)).collect()
}

fn component(mpi: &Mpi, libraries: &Path) -> Result<Vec<(&'static str, String)>> {
    let name = &mpi.name;
    if !matches!(mpi.family, Family::OpenMpi { .. }) {
        bail!("{name} takes no pml component; it works with --via ofi");
    }
    let built = mpi.build().map(|(id, own)| (libraries.join("openmpi").join(id), own));
    let Some((ours, own)) = built.filter(|(ours, _)| ours.join("mca_pml_halyard.so").exists())
    else {
        bail!(
            "{} has no pml component for this build of {name}; it works with --via ofi",
            libraries.display()
        );
    };
    let mut variables = settings(&[("OMPI_MCA_pml", "halyard")], &WINDOWS);
    variables.push(prepend("OMPI_MCA_mca_base_component_path", &ours, &own.to_string_lossy())?);
    Ok(variables)
}

/// The same for every client, since the launcher may be one that we do not know, such as `srun`.
fn psm2(libraries: &Path) -> Result<Vec<(&'static str, String)>> {
    let library = installed(libraries.join("psm2/libpsm2.so.2"))?;
    let open_mpi = [("OMPI_MCA_pml", "cm"), ("OMPI_MCA_mtl", "psm2")];
    let libfabric = [("FI_PROVIDER", "psm2"), ("I_MPI_FABRICS", "ofi")];
    let mut variables = settings(&open_mpi, &[WINDOWS, libfabric].concat());
    variables.push(prepend("LD_LIBRARY_PATH", library.parent().unwrap_or(libraries), "")?);
    Ok(variables)
}

fn installed(file: PathBuf) -> Result<PathBuf> {
    ensure!(file.exists(), "{} is missing; `make install` puts it there", file.display());
    Ok(file)
}

fn provider(mpi: &Mpi, libraries: &Path) -> Result<Vec<(&'static str, String)>> {
    let directory = libraries.join("libfabric");
    installed(directory.join("libhalyard-fi.so"))?;
    // A site often names its own fabric's provider in the MPI's terms, which outrank `FI_PROVIDER`.
    let tagged_layer = [
        ("OMPI_MCA_pml", "cm"),
        ("OMPI_MCA_mtl", "ofi"),
        ("OMPI_MCA_mtl_ofi_provider_include", "halyard"),
    ];
    let mut variables = match mpi.family {
        // Debian's configuration turns off the one-sided component that runs over messages.
        Family::OpenMpi { major: ..5 } => {
            settings(&tagged_layer, &[("OMPI_MCA_osc", "sm,pt2pt"), ("OMPI_MCA_btl", "self")])
        }
        Family::OpenMpi { .. } => {
            // Open MPI 5 hands libfabric every integer as unsigned, so a minimum or maximum of
            // negative ones would be wrong if it were left to the provider's atomics.
            let own_arithmetic = ("OMPI_MCA_osc_rdma_acc_use_amo", "0");
            let one_sided =
                [("OMPI_MCA_osc", "^ucx"), ("OMPI_MCA_btl", "self,ofi"), own_arithmetic];
            settings(&tagged_layer, &one_sided)
        }
        // These two keep local ranks on their own shared memory unless told that none is local.
        Family::Mpich => {
            settings(&[("MPIR_CVAR_CH4_NETMOD", "ofi"), ("MPIR_CVAR_NOLOCAL", "1")], &[])
        }
        Family::Intel => {
            settings(&[("I_MPI_FABRICS", "ofi"), ("I_MPI_OFI_PROVIDER", "halyard")], &[])
        }
    };
    variables.push(("FI_PROVIDER", "halyard".into()));
    variables.push(prepend("FI_PROVIDER_PATH", &directory, "")?);
    Ok(variables)
}
