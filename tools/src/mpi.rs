//! Recognises an installed MPI by asking its launcher.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail};

/// The families of MPI, which differ in how they are told to use Halyard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    OpenMpi { major: u32 },
    Mpich,
    Intel,
}

/// An installed MPI.
#[derive(Debug)]
pub struct Mpi {
    pub family: Family,
    /// Its name and version, for people.
    pub name: String,
    launcher: PathBuf,
}

/// Whether `program` is named as MPI launchers are, such as `mpirun` or `/opt/bin/mpiexec.hydra`.
pub fn is_launcher(program: &Path) -> bool {
    let named = |stem| ["mpirun", "mpiexec", "orterun", "oshrun"].iter().any(|name| stem == *name);
    program.file_prefix().is_some_and(named) && locate(program).is_some()
}

/// The executable file that a shell would run for `program`.
fn locate(program: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    if program.components().count() > 1 {
        return Some(program.into()).filter(runs);
    }
    env::split_paths(&env::var_os("PATH")?).map(|directory| directory.join(program)).find(runs)
}

/// All that `program` prints, on both streams.
fn ask(program: &Path, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", program.display()))?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

impl Mpi {
    /// The MPI at `place`, which is its prefix or its launcher, or else the first on `PATH`.
    pub fn find(place: Option<&Path>) -> Result<Self> {
        let candidates = match place {
            Some(prefix) if prefix.is_dir() && !is_launcher(prefix) => {
                vec![prefix.join("bin/mpiexec"), prefix.join("bin/mpirun"), prefix.join("mpiexec")]
            }
            Some(launcher) => vec![launcher.into()],
            None => vec!["mpiexec".into(), "mpirun".into()],
        };
        let Some(launcher) = candidates.iter().find_map(|candidate| locate(candidate)) else {
            let place = place.map_or("on PATH".into(), |place| format!("at {}", place.display()));
            bail!("no mpiexec or mpirun {place}; give the MPI's prefix with --mpi");
        };
        let banner = ask(&launcher, &["--version"])?;
        let (family, name) = recognise(&banner).with_context(|| {
            let said = banner.lines().next().unwrap_or_default();
            format!(
                "{} is not Open MPI, MPICH or Intel MPI: asked for its version, it said {said:?}",
                launcher.display()
            )
        })?;
        Ok(Self { family, name, launcher })
    }

    /// For an Open MPI, the build id of its `libmpi` and the directory of its own components.
    pub fn build(&self) -> Option<(String, PathBuf)> {
        let info = fs::canonicalize(&self.launcher).ok()?.with_file_name("ompi_info");
        let paths = ask(&info, &["--parsable", "--path", "libdir", "--path", "pkglibdir"]).ok()?;
        let path = |key| paths.lines().find_map(|line| line.strip_prefix(key)).map(PathBuf::from);
        let libraries = path("path:libdir:")?;
        // Without the development package, Debian has only the numbered name, two levels up.
        let names = ["libmpi.so", "libmpi.so.40", "../../libmpi.so.40"];
        let library = names.iter().find_map(|name| fs::read(libraries.join(name)).ok())?;
        Some((build_id(&library)?, path("path:pkglibdir:")?))
    }
}

fn recognise(banner: &str) -> Option<(Family, String)> {
    let version = banner
        .split_whitespace()
        .find(|word| word.contains('.') && word.starts_with(|first: char| first.is_ascii_digit()))
        .or_else(|| banner.split_once("Version ")?.1.split_whitespace().next())?;
    let (family, name) = if banner.contains("Open MPI") || banner.contains("OpenRTE") {
        (Family::OpenMpi { major: version.split('.').next()?.parse().ok()? }, "Open MPI")
    } else if banner.contains("Intel(R) MPI") {
        (Family::Intel, "Intel MPI")
    } else if banner.contains("HYDRA") {
        (Family::Mpich, "MPICH")
    } else {
        return None;
    };
    Some((family, format!("{name} {version}")))
}

/// The GNU build id of an ELF file, in hexadecimal.
///
/// Its note is three words (the name's length, the id's length, the type) and the name, and the
/// linker puts it near the start of the file.
fn build_id(elf: &[u8]) -> Option<String> {
    const BUILD_ID_TYPE: u32 = 3;
    let words = elf.as_chunks::<4>().0;
    let is_note = |note: &[[u8; 4]]| {
        (note[0], note[2], &note[3]) == (4u32.to_ne_bytes(), BUILD_ID_TYPE.to_ne_bytes(), b"GNU\0")
    };
    let at = words.windows(4).position(is_note)?;
    let id = elf[(at + 4) * 4..].get(..u32::from_ne_bytes(words[at + 1]) as usize)?;
    Some(id.iter().map(|byte| format!("{byte:02x}")).collect())
}
