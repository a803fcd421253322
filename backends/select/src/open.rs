//! Opens the backends that the settings allow, and keeps the reason for each that will not open.

use std::path::Path;

use halyard_config::{Fallback, Settings, info, warn, warn_once};
use halyard_hal::{Error, ErrorKind, Result};
use halyard_loopback::Loopback;
use halyard_shm::Shm;
use halyard_tcp::Tcp;

use crate::{Backends, Lane, plugins};

/// Why a peer on another machine would get `tcp` and not RDMA, and what to do then.
pub(crate) struct Shortfall {
    reason: String,
    fatal: bool,
}

impl Shortfall {
    pub fn report(&self) -> Result<()> {
        let reason = &self.reason;
        if self.fatal {
            let why = format_args!("{reason}, and HALYARD_TCP_FALLBACK=fail rules out tcp");
            return Err(Error::new(ErrorKind::Unreachable, why));
        }
        warn_once!("using tcp in place of RDMA: {reason}. HALYARD_TCP_FALLBACK=allow accepts that");
        Ok(())
    }
}

impl Backends {
    /// Every backend's name, plugins included, in the default order of preference.
    pub fn names(settings: &Settings) -> Vec<String> {
        let mut plugins = plugins::find(settings);
        plugins.retain(|name, _| !["self", "shm", "tcp"].contains(&name.as_str()));
        ["self".into(), "shm".into()]
            .into_iter()
            .chain(plugins.into_keys())
            .chain(["tcp".into()])
            .collect()
    }

    /// Opens the backends that `settings` allow. One that fails is left out, unless they name it.
    pub fn open(settings: &Settings) -> Result<Self> {
        let names = Self::names(settings);
        let allowed = settings.backends.resolve(&Vec::from_iter(names.iter().map(String::as_str)));
        let allowed = allowed.map_err(|error| Error::new(ErrorKind::Setting, error))?;
        let (mut this, mut unusable) = (Self::default(), Vec::new());
        for name in &allowed {
            let error = match this.open_one(name, settings) {
                Ok(lane) => {
                    this.lanes.push((name.clone(), lane));
                    continue;
                }
                Err(error) => Error::new(error.kind(), format_args!("{name} is unusable: {error}")),
            };
            match error.kind() {
                // Without shm, local peers would be slow in silence.
                _ if settings.backends.names(name) || name == "shm" => return Err(error),
                ErrorKind::Setting => return Err(error),
                ErrorKind::Invalid => warn!("{error}"),
                _ => info!("{error}"),
            }
            unusable.push(error);
        }
        let left_out_on_purpose = settings.backends.names("tcp") || allowed.len() < names.len();
        this.shortfall = this.shortfall(settings.tcp_fallback, left_out_on_purpose, &unusable);
        Ok(this)
    }

    fn open_one(&mut self, name: &str, settings: &Settings) -> Result<Lane> {
        Ok(match name {
            "self" => {
                self.loopback = Some(Loopback::default());
                Lane::Loopback
            }
            "shm" => {
                self.shm = Some(Shm::new(settings)?);
                Lane::Shm
            }
            "tcp" => {
                self.tcp = Some(Tcp::new(settings)?);
                Lane::Tcp
            }
            _ => {
                let file = plugins::find(settings).remove(name).unwrap_or_default();
                let too_many = |_| Error::new(ErrorKind::Limit, "there are too many plugins");
                let index = self.plugins.len().try_into().map_err(too_many)?;
                self.plugins.push(plugins::load(&file, settings)?);
                Lane::Plugin(index)
            }
        })
    }

    fn shortfall(
        &self,
        policy: Fallback,
        on_purpose: bool,
        unusable: &[Error],
    ) -> Option<Shortfall> {
        let mut preferred = self.lanes().take_while(|&(_, lane)| lane != Lane::Tcp);
        let faulty = unusable.iter().find(|error| error.kind() != ErrorKind::Unsupported);
        let has_device =
            || Path::new("/sys/class/infiniband").read_dir().is_ok_and(|it| it.count() > 0);
        let fatal = policy == Fallback::Fail;
        let reason = match (preferred.find(|&(_, lane)| self.is_network(lane)), faulty) {
            _ if policy == Fallback::Allow => return None,
            (Some((name, _)), _) => format!("the peer does not offer {name}"),
            (None, Some(error)) => error.to_string(),
            _ if on_purpose || !(fatal || has_device()) => return None,
            _ => unusable.first().map_or("no RDMA plugin is installed".into(), Error::to_string),
        };
        Some(Shortfall { reason, fatal })
    }
}
