//! Opens the backends that the settings allow, and keeps the reason for each that will not open.

use std::path::PathBuf;
use std::sync::Arc;

use halyard_config::{Settings, info, warn};
use halyard_hal::{Error, ErrorKind, Result};
use halyard_loopback::Loopback;
use halyard_shm::Shm;
use halyard_tcp::Tcp;

use crate::{Backends, Lane, Shortfall, plugins};

impl Backends {
    /// Every backend's name, plugins included, in the default order of preference.
    pub fn names(settings: &Settings) -> Vec<String> {
        ["self".into(), "shm".into()]
            .into_iter()
            .chain(plugins::find(settings).into_keys())
            .chain(["tcp".into()])
            .collect()
    }

    /// The file of the backend `name`, if it is a plugin.
    pub fn plugin_file(name: &str, settings: &Settings) -> Option<PathBuf> {
        plugins::find(settings).remove(name)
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
        let left_out_on_purpose =
            settings.backends.names("tcp") || leaves_out_rdma(&allowed, &names);
        this.shortfall =
            Shortfall::of(&this, settings.tcp_fallback, left_out_on_purpose, &unusable)
                .map(Arc::new);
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
                let file = Self::plugin_file(name, settings).unwrap_or_default();
                let too_many = |_| Error::new(ErrorKind::Limit, "there are too many plugins");
                let index = self.plugins.len().try_into().map_err(too_many)?;
                self.plugins.push(plugins::load(&file, settings)?);
                Lane::Plugin(index)
            }
        })
    }
}

/// Whether only some of `all` are `allowed`, and `verbs`, which suits every RDMA device, is not.
fn leaves_out_rdma(allowed: &[String], all: &[String]) -> bool {
    allowed.len() < all.len() && !allowed.iter().any(|name| name == "verbs")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn excluding_another_backend_is_no_wish_for_tcp() {
        let all = ["self", "shm", "mlx5", "verbs", "tcp"].map(String::from);
        let without = |name| Vec::from_iter(all.iter().filter(|it| *it != name).cloned());
        let verdicts = ["shm", "mlx5", "verbs"].map(|name| leaves_out_rdma(&without(name), &all));
        assert_eq!(verdicts, [false, false, true]);
    }
}
