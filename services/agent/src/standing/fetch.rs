//! Fetches the program that the orders name, and checks it against the key that the machine pinned.

use outrigger_identity::{sha256_hex, signing};
use outrigger_proto::v1::{OrderedUpgrade, Program};

/// As large as a blob may be.
const MAX_BYTES: u64 = outrigger_orders::state::MAX_BYTES;

/// What the release key signed, if that suits this machine.
pub fn admit(order: &OrderedUpgrade, keys: &[impl AsRef<[u8]>]) -> Result<Program, String> {
    let program: Program = signing::verify(&order.program.clone().unwrap_or_default(), keys)
        .map_err(|_| "the release key that this machine has pinned did not sign the program")?;
    if program.arch != std::env::consts::ARCH {
        return Err(format!("the program is for {}, and this machine is {}", program.arch, std::env::consts::ARCH));
    }
    if program.bytes > MAX_BYTES {
        return Err("the program is larger than the limit of 256 MiB".into());
    }
    Ok(program)
}

pub fn check(program: &Program, file: &[u8]) -> Result<(), String> {
    if sha256_hex(file) != program.digest {
        return Err("the program that control sent is not the one that was signed".into());
    }
    match crate::program::identify(file).map_err(|error| format!("the program is refused: {error}"))? {
        (arch, version) if arch == program.arch && version == program.version => Ok(()),
        (arch, version) => Err(format!("the program is {version} for {arch}, and was signed as another")),
    }
}

#[cfg(test)]
mod tests {
    use outrigger_identity::{random_hex, signing::Signer};

    use super::*;

    #[test]
    fn only_a_program_that_the_pinned_key_signed_for_this_architecture_is_taken() {
        let [release, control] = [(); 2].map(|()| Signer::parse(&random_hex::<32>()).unwrap());
        let file = std::fs::read("/proc/self/exe").unwrap();
        let (version, arch) = (outrigger_machine::version().into(), std::env::consts::ARCH.into());
        let program = Program { version, arch, digest: sha256_hex(&file), bytes: file.len() as u64 };
        let admit = |signer: &Signer, program: &Program| {
            admit(
                &OrderedUpgrade { program: Some(signer.sign(program)), ..OrderedUpgrade::default() },
                &release.public_keys(),
            )
        };
        assert_eq!(admit(&release, &program).and_then(|program| check(&program, &file)), Ok(()));
        assert!(admit(&control, &program).unwrap_err().contains("did not sign"));
        assert!(
            admit(&release, &Program { arch: "other".into(), ..program.clone() }).unwrap_err().contains("is for other")
        );
        assert!(check(&program, &file[1..]).unwrap_err().contains("not the one that was signed"));
        assert!(
            check(&Program { version: "9.9.9".into(), ..program }, &file).unwrap_err().contains("signed as another")
        );
    }
}
