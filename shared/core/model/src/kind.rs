//! What can be done with a kind without knowing the type of its spec.

use std::{fmt, str::FromStr};

use schemars::Schema;

use crate::{
    Invalid, Kind, MirroredKind, Resource, Scope, Spec, columns::Column, kinds::to_json, names, parse_spec,
    spec::schema_of, unknown_name,
};

/// A [`Spec`] without its type.
pub(crate) struct Description {
    plural: &'static str,
    scope: Scope,
    is_free_form: bool,
    phases: &'static [&'static str],
    columns: &'static [Column],
    spec_schema: fn() -> Schema,
    status_schema: fn() -> Schema,
    canonical_spec: fn(&str) -> Result<String, Invalid>,
}

impl Description {
    pub const fn of<S: Spec>() -> Self {
        Self {
            plural: S::PLURAL,
            scope: S::SCOPE,
            is_free_form: S::IS_FREE_FORM,
            phases: S::PHASES,
            columns: S::COLUMNS,
            spec_schema: schema_of::<S>,
            status_schema: schema_of::<S::Status>,
            canonical_spec: |json| parse_spec::<S>(json).map(|spec| to_json(&spec)),
        }
    }
}

/// Makes [`Kind`] from the table in `kinds/mod.rs`.
macro_rules! kinds {
    ($($kind:ident($($spec:ident)::+),)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Kind {
            $($kind,)*
            /// A Kubernetes kind that operators mirror. Parse its name, such as `deployments.apps`, to get one.
            Mirrored($crate::MirroredKind),
        }

        $(impl $crate::Registered for $($spec)::+ { const KIND: Kind = Kind::$kind; })*

        impl Kind {
            /// Outrigger's own.
            pub const ALL: &[Self] = &[$(Self::$kind,)*];

            pub fn as_str(&self) -> &str {
                match self { $(Self::$kind => stringify!($kind),)* Self::Mirrored(kind) => kind.as_str() }
            }

            pub(crate) fn description(self) -> &'static $crate::kind::Description {
                match self {
                    $(Self::$kind => &const { $crate::kind::Description::of::<$($spec)::+>() },)*
                    Self::Mirrored(_) => Self::Object.description(),
                }
            }
        }

        /// Calls a macro with the spec type of every kind, so that code which must cover them all does not compile otherwise.
        #[macro_export]
        macro_rules! with_every_spec {
            ($then:ident) => { $then! { $(::outrigger_model::kinds::$($spec)::+),* } };
        }
    };
}
pub(crate) use kinds;

impl Kind {
    /// In lower case, as in `outrigger get runs`.
    pub fn plural(&self) -> &str {
        if let Self::Mirrored(kind) = self { kind.as_str() } else { self.description().plural }
    }

    /// In lower case, as in `run/r-7f3k`.
    pub fn singular(self) -> String {
        self.as_str().to_ascii_lowercase()
    }

    /// The JSON Schema of its manifests.
    pub fn schema(self) -> Schema {
        let mut schema = Resource::schema();
        if let Some(spec) = schema.pointer_mut("/properties/spec") {
            *spec = self.spec_schema().to_value();
        }
        schema
    }

    /// The JSON Schema of its spec.
    pub fn spec_schema(self) -> Schema {
        (self.description().spec_schema)()
    }

    /// The JSON Schema of its status.
    pub fn status_schema(self) -> Schema {
        (self.description().status_schema)()
    }

    /// Checks a spec, and writes it in the one form that is stored, so that equal specs are equal text.
    pub fn canonical_spec(self, json: &str) -> Result<String, Invalid> {
        if let Self::Mirrored(_) = self {
            return Err(Invalid::new("kind", self.read_only()));
        }
        (self.description().canonical_spec)(json)
    }

    /// Whether a cluster and a namespace are part of its key.
    pub fn is_namespaced(self) -> bool {
        self.scope() == Scope::Namespace
    }

    /// Whether it is in a cluster, or can be placed in one.
    pub fn has_cluster(self) -> bool {
        self.scope() != Scope::Project
    }

    /// What its `status.phase` can be.
    pub fn phases(self) -> &'static [&'static str] {
        self.description().phases
    }

    pub fn check_name(self, name: &str) -> Result<(), String> {
        match self {
            Self::Model => names::check_model_alias(name),
            _ if self.is_free_form() => names::check_object_name(name),
            _ => names::check_name(name),
        }
    }

    pub(crate) fn scope(self) -> Scope {
        self.description().scope
    }

    /// Not public: see [`Spec::IS_FREE_FORM`].
    #[doc(hidden)]
    pub fn is_free_form(self) -> bool {
        self.description().is_free_form
    }

    /// Not public: see [`Spec::COLUMNS`].
    #[doc(hidden)]
    pub fn columns(self) -> &'static [Column] {
        self.description().columns
    }

    /// Not public: refuses a cluster or a namespace that could not narrow it.
    #[doc(hidden)]
    pub fn check_scope(self, names_cluster: bool, names_namespace: bool) -> Result<(), String> {
        if names_cluster && !self.has_cluster() {
            Err(format!("{} belong to the whole project, and have no cluster", self.plural()))
        } else if names_namespace && !self.is_namespaced() {
            Err(format!("{} have no namespace", self.plural()))
        } else {
            Ok(())
        }
    }

    /// Not public: why a mirrored kind cannot be changed.
    #[doc(hidden)]
    pub fn read_only(self) -> String {
        format!("{self} are mirrored from Kubernetes, and read-only here; change them with kubectl")
    }
}

impl FromStr for Kind {
    type Err = String;

    /// Takes any letter case, singular or plural.
    fn from_str(text: &str) -> Result<Self, String> {
        let named = |kind: &&Self| kind.as_str().eq_ignore_ascii_case(text) || kind.plural().eq_ignore_ascii_case(text);
        let known = || Self::ALL.iter().map(|kind| kind.as_str()).collect::<Vec<_>>();
        let found = Self::ALL.iter().find(named).copied().or_else(|| MirroredKind::parse(text).map(Self::Mirrored));
        found.ok_or_else(|| match unknown_name("kind", text, &known()) {
            guess if guess.ends_with('?') => guess,
            list => format!("{list}; a mirrored Kubernetes kind has its group after a dot, as in deployments.apps"),
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.as_str())
    }
}
