//! Fills [`Settings`] from the site file, the environment and the program, in that order.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Mutex;
use std::{env, fs};

use crate::row::{Assignment, Origin, PREFIX, Row};
use crate::{Error, Settings, log, warn};

/// What `halyard run` tells its ranks. They are not settings.
const LAUNCHER_NAMES: &[&str] = &["HALYARD_RANK", "HALYARD_SIZE"];

impl Settings {
    /// The defaults, under the site file, under the environment. Also applies the log level.
    ///
    /// A bad value is an error. An unknown name draws one warning in the life of the process.
    pub fn load() -> Result<Self, Error> {
        let mut variables = Vec::new();
        for (name, value) in env::vars_os() {
            let name = name.to_string_lossy().into_owned();
            if name.starts_with(PREFIX) && !LAUNCHER_NAMES.contains(&name.as_str()) {
                let bad = |value| Error::new(format!("{name}: {value:?} is not UTF-8 text"));
                let value = value.into_string().map_err(bad)?;
                variables.push((name, value));
            }
        }
        let mut unknown = Vec::new();
        let settings = Self::from_layers(&variables, &mut unknown)?;
        settings.apply_log_level();
        warn_of_new(unknown);
        Ok(settings)
    }

    /// Sets one value over all other layers. `name` may leave out `HALYARD_`. An empty `value`
    /// changes nothing.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        self.assign(Row::named(name)?, value, Origin::Api)
    }

    /// Makes [`Self::log`] the level of this process's logger, if a layer has set it. So the default
    /// never undoes what the program chose for an earlier endpoint.
    #[doc(hidden)]
    pub fn apply_log_level(&self) {
        if self.assignments.iter().any(|made| made.field == "log") {
            log::set_level(self.log);
        }
    }

    fn from_layers(
        variables: &[(String, String)],
        unknown: &mut Vec<Error>,
    ) -> Result<Self, Error> {
        let mut known = Vec::new();
        for (name, value) in variables {
            match Row::named(name) {
                Ok(row) => known.push((row, value)),
                Err(error) => unknown.push(error),
            }
        }
        let mut settings = Self::default();
        let apply_environment = |settings: &mut Self| {
            known.iter().try_for_each(|(row, text)| settings.assign(row, text, Origin::Environment))
        };
        // Once to learn which file to read, and again to override that file.
        apply_environment(&mut settings)?;
        if let Some(path) = settings.config_file.clone() {
            let optional = settings.config_file == Self::default().config_file;
            match fs::read(&path) {
                Ok(bytes) => settings.apply_file(&path, &decode(&bytes), unknown)?,
                Err(cause) if optional && cause.kind() == ErrorKind::NotFound => {}
                Err(cause) => {
                    let message = format!("HALYARD_CONFIG_FILE: cannot read {path:?}: {cause}");
                    return Err(Error::new(message));
                }
            }
        }
        apply_environment(&mut settings)?;
        Ok(settings)
    }

    fn apply_file(
        &mut self,
        path: &Path,
        text: &str,
        unknown: &mut Vec<Error>,
    ) -> Result<(), Error> {
        for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let origin = Origin::File(path.into(), index + 1);
            let locate = |error: Error| Error::new(format!("{origin}: {error}"));
            let Some((name, value)) = split_line(line).map_err(locate)? else { continue };
            match Row::named(name) {
                // `halyard config` lists it, but it is too late for a file to name another.
                Ok(row) if row.field == "config_file" => {}
                // `decode` left this mark, with which a path would name some other file.
                Ok(_) if value.contains(char::REPLACEMENT_CHARACTER) => {
                    return Err(locate(Error::new(format!("{name}: the value is not UTF-8 text"))));
                }
                Ok(row) => self.assign(row, value, origin.clone()).map_err(locate)?,
                Err(error) => unknown.push(locate(error)),
            }
        }
        Ok(())
    }

    pub(crate) fn assign(&mut self, row: &Row, text: &str, origin: Origin) -> Result<(), Error> {
        let text = text.trim();
        let text = quoted(text).filter(|(_, rest)| rest.is_empty()).map_or(text, |q| q.0.trim());
        if text.is_empty() {
            return Ok(());
        }
        (row.store)(self, text).ok_or_else(|| {
            Error::new(format!("{}: bad value {text:?}; expected {}", row.name(), (row.accepts)()))
        })?;
        let value = (row.show)(self);
        self.assignments.retain(|made| made.field != row.field);
        self.assignments.push(Assignment { field: row.field, value, origin });
        Ok(())
    }
}

/// The text of a file, as Unix or Windows editors save it.
fn decode(bytes: &[u8]) -> String {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// What stands between the quotes that open `text`, and what follows them.
fn quoted(text: &str) -> Option<(&str, &str)> {
    [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')]
        .into_iter()
        .find_map(|(open, close)| text.strip_prefix(open)?.split_once(close))
}

/// The name and value in `[export] NAME = value  # comment`, or none for a blank line or comment.
fn split_line(line: &str) -> Result<Option<(&str, &str)>, Error> {
    let line = line.trim();
    if line.is_empty() || line.starts_with(['#', ';']) {
        return Ok(None);
    }
    let malformed = || Error::new(format!("expected NAME = value, but found {line:?}"));
    let (name, value) = line.split_once('=').ok_or_else(malformed)?;
    let name = match name.split_whitespace().collect::<Vec<_>>()[..] {
        [name] | ["export", name] => name,
        _ => return Err(malformed()),
    };
    if let Some((inside, rest)) = quoted(value.trim_start()) {
        let rest = rest.trim_start();
        let ends = rest.is_empty() || rest.starts_with('#');
        return if ends { Ok(Some((name, inside))) } else { Err(malformed()) };
    }
    if value.trim_start().starts_with(['"', '\'']) {
        return Err(malformed());
    }
    // As in a shell, a comment starts a word, so that a path may hold `#`.
    let mut marks = value.match_indices('#').map(|(at, _)| at);
    let comment = marks.find(|&at| value[..at].ends_with(char::is_whitespace));
    Ok(Some((name, &value[..comment.unwrap_or(value.len())])))
}

fn warn_of_new(unknown: Vec<Error>) {
    static WARNED: Mutex<Vec<Error>> = Mutex::new(Vec::new());
    let Ok(mut warned) = WARNED.lock() else { return };
    for error in unknown {
        if !warned.contains(&error) {
            warn!("{error}");
            warned.push(error);
        }
    }
}
