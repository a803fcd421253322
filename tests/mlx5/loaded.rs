//! The model, loaded into the test program itself.

use std::ffi::{CString, c_char, c_long};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use halyard_config::Settings;
use halyard_tests::{DEADLINE, connectx, staged};
use libloading::Library;

/// Once these are loaded, the plugin finds them by their names.
static LIBRARIES: LazyLock<[Library; 2]> = LazyLock::new(|| {
    // SAFETY: they are the model.
    ["libibverbs.so.1", "libmlx5.so.1"]
        .map(|name| unsafe { Library::new(connectx::libraries().join(name)) }.unwrap())
});

/// The model's switches and totals. They are the whole process's, so one test at a time has them.
pub struct Model(#[expect(dead_code)] MutexGuard<'static, ()>);

impl Model {
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        LazyLock::force(&LIBRARIES);
        Self(TURN.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn set(&self, name: &str, value: c_long) {
        // SAFETY: `model.h` declares it so.
        unsafe {
            let set =
                LIBRARIES[0].get::<unsafe extern "C" fn(*const c_char, c_long)>(b"connectx_set");
            set.unwrap()(CString::new(name).unwrap().as_ptr(), value);
        }
    }

    pub fn get(&self, name: &str) -> c_long {
        // SAFETY: as above.
        unsafe {
            let get =
                LIBRARIES[0].get::<unsafe extern "C" fn(*const c_char) -> c_long>(b"connectx_get");
            get.unwrap()(CString::new(name).unwrap().as_ptr())
        }
    }

    /// Settings that find the staged plugin, and ask for it.
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.set("BACKENDS", "mlx5").unwrap();
        settings.mlx5_check_timeout = DEADLINE;
        settings.backend_path = Some(staged("lib/halyard/backends"));
        settings
    }
}
