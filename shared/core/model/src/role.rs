//! The built-in roles. Control's `authz` says what each allows.

use strum::VariantNames;

use crate::unknown_name;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantNames,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive, parse_err_ty = String, parse_err_fn = unknown_role)]
#[non_exhaustive]
pub enum Role {
    Viewer,
    Approver,
    Editor,
    Owner,
    Caller,
    Operator,
}

fn unknown_role(text: &str) -> String {
    unknown_name("role", text, Role::VARIANTS)
}

impl Role {
    pub const ALL: [Self; 6] = *<Self as strum::VariantArray>::VARIANTS.first_chunk().expect("six roles");

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
