//! Opens endpoints, with the program's own settings laid over the environment's.

use halyard_config::Settings;
use halyard_hal::lock::NoLock;
use halyard_hal::{Error, ErrorKind, Result};

use super::{Endpoint, Inner, SharedEndpoint};
use crate::engine::Engine;
use crate::wait::Shared;

/// The settings of an endpoint that is yet to be opened.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    changes: Vec<(String, String)>,
}

impl Builder {
    /// Overrides a setting, named and written as in the environment. Opening checks the value.
    pub fn set(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.changes.push((name.into(), value.to_string()));
        self
    }

    /// Opens an endpoint for one thread at a time.
    pub fn open(&self) -> Result<Endpoint> {
        let inner = Inner::new(self.open_engine()?);
        Ok(Endpoint { shared: Shared::with_lock(NoLock::default(), inner) })
    }

    /// Opens an endpoint for several threads at once.
    pub fn open_shared(&self) -> Result<SharedEndpoint> {
        Ok(Endpoint { shared: Shared::concurrent(Inner::new(self.open_engine()?)) })
    }

    /// Opens a [`SharedEndpoint`] that takes no lock, unless `HALYARD_LOCK` names one.
    ///
    /// # Safety
    /// Threads use it one at a time, and synchronise with each other between uses.
    pub unsafe fn open_serialized(&self) -> Result<SharedEndpoint> {
        let inner = Inner::new(self.open_engine()?);
        // SAFETY: the caller's promise.
        Ok(Endpoint { shared: unsafe { Shared::serialized(inner) } })
    }

    /// Opens a bare engine.
    pub fn open_engine(&self) -> Result<Engine> {
        let bad = |error| Error::new(ErrorKind::Setting, error);
        let mut settings = Settings::load().map_err(bad)?;
        for (name, value) in &self.changes {
            settings.set(name, value).map_err(bad)?;
        }
        settings.apply_log_level();
        Engine::open(&settings)
    }
}
