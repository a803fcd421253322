//! What a row of the table turns into: a field of [`Settings`], and a way to reach it by name.

use std::fmt;
use std::path::PathBuf;

use crate::Settings;
use crate::error::{Error, suggestion};

/// What every setting's name starts with.
pub(crate) const PREFIX: &str = "HALYARD_";

/// One setting, with its type erased.
pub(crate) struct Row {
    pub field: &'static str,
    pub help: &'static str,
    pub default: &'static str,
    pub accepts: fn() -> String,
    /// Stores the value that the text spells, if it is one that the row accepts.
    pub store: fn(&mut Settings, &str) -> Option<()>,
    pub show: fn(&Settings) -> String,
}

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $field:ident: $type:ty = $default:literal, $kind:expr;)+) => {
        /// The value of every setting. [`Settings::load`] gives what the user asked for, and
        /// [`Settings::default`] the defaults alone.
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $help])+ pub $field: $type,)+
            pub(crate) assignments: Vec<$crate::row::Assignment>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($field: $crate::kind::Kind::parse(&$kind, $default)
                        .expect(concat!("the default of ", stringify!($field), " is in range")),)+
                    assignments: Vec::new(),
                }
            }
        }

        pub(crate) const ROWS: &[$crate::row::Row] = &[$($crate::row::Row {
            field: stringify!($field),
            help: concat!($($help),+),
            default: $default,
            accepts: || $crate::kind::Kind::accepts(&$kind),
            store: |settings, text| {
                settings.$field = $crate::kind::Kind::parse(&$kind, text)?;
                Some(())
            },
            show: |settings| $crate::kind::Kind::show(&$kind, &settings.$field),
        },)+];
    };
}
pub(crate) use settings;

impl Row {
    /// The row called `name`, in any letter case, with or without the prefix.
    pub fn named(name: &str) -> Result<&'static Self, Error> {
        let capitals = name.trim().to_ascii_uppercase();
        let bare = capitals.strip_prefix(PREFIX).unwrap_or(&capitals);
        let rows = crate::table::ROWS;
        rows.iter().find(|row| row.field.eq_ignore_ascii_case(bare)).ok_or_else(|| {
            let nearest = suggestion(bare, rows.iter().map(|row| (row.field, row.name())));
            Error::new(format!(
                "{}: no such setting{nearest} `halyard config` lists them all",
                name.trim()
            ))
        })
    }

    pub fn name(&self) -> String {
        format!("{PREFIX}{}", self.field.to_ascii_uppercase())
    }
}

/// The layer that gave a setting its value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// This site file, at this line.
    File(PathBuf, usize),
    /// An environment variable.
    Environment,
    /// This PSM2 variable, which only `libpsm2` reads.
    Alias(&'static str),
    /// The program.
    Api,
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => formatter.write_str("default"),
            Self::File(path, line) => write!(formatter, "{}:{line}", path.display()),
            Self::Environment => formatter.write_str("environment"),
            Self::Alias(name) => write!(formatter, "{name}, for PSM2 programs only"),
            Self::Api => formatter.write_str("program"),
        }
    }
}

/// A layer's word on one setting. The value is kept to notice a later write to the public field.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    pub field: &'static str,
    pub value: String,
    pub origin: Origin,
}

/// One setting, described for people.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The environment variable.
    pub name: String,
    /// The current value, in a form that reads back. Empty if unset.
    pub value: String,
    /// Where that value came from.
    pub origin: Origin,
    /// The value when nothing sets it.
    pub default: &'static str,
    /// The values that it accepts.
    pub accepts: String,
    /// What it does.
    pub help: &'static str,
}

impl Settings {
    /// Every setting, in the table's order.
    pub fn entries(&self) -> Vec<Entry> {
        let defaults = Self::default();
        let describe = |row: &Row| {
            let value = (row.show)(self);
            let origin = match self.assignments.iter().rfind(|made| made.field == row.field) {
                Some(made) if made.value == value => made.origin.clone(),
                None if (row.show)(&defaults) == value => Origin::Default,
                _ => Origin::Api,
            };
            let (name, accepts, help) = (row.name(), (row.accepts)(), row.help.trim());
            Entry { name, value, origin, default: row.default, accepts, help }
        };
        crate::table::ROWS.iter().map(describe).collect()
    }
}
