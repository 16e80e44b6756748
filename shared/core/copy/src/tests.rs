use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::PathBuf,
    sync::mpsc,
};

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

/// It breaks after `steps`, and counts the data that it has sent.
struct Channel {
    to: mpsc::Sender<Step>,
    from: mpsc::Receiver<Step>,
    steps: usize,
    data: usize,
}

impl Wire for Channel {
    fn send(&mut self, step: Step) -> io::Result<()> {
        self.steps = self.steps.checked_sub(1).ok_or(io::ErrorKind::BrokenPipe)?;
        match &step {
            Step::Placed(_) | Step::Done(()) => return Ok(()),
            Step::Data(data) => self.data += data.len(),
            _ => {}
        }
        Ok(self.to.send(Step::parse(step.framed().slice(4..))?).map_err(|_| io::ErrorKind::BrokenPipe)?)
    }

    fn next(&mut self) -> io::Result<Step> {
        Ok(self.from.recv().map_err(|_| io::ErrorKind::UnexpectedEof)?)
    }
}

fn bytes(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().into()
}

fn target(path: &Path, name: &[u8]) -> Target {
    Target { path: bytes(path), name: name.into(), is_recursive: true, ..Target::default() }
}

/// Gives the receiver's result, and how much data was sent.
fn copy(from: &Path, to: &Target, steps: usize) -> (io::Result<()>, usize) {
    let ((to_receiver, from_sender), (to_sender, from_receiver)) = (mpsc::channel(), mpsc::channel());
    let source = Source { path: bytes(from), is_recursive: true };
    let sender = std::thread::spawn(move || {
        let mut wire = Channel { to: to_receiver, from: from_receiver, steps, data: 0 };
        let _ = send::send(&mut wire, &source);
        wire.data
    });
    let received = receive::receive(&mut Channel { to: to_sender, from: from_sender, steps: usize::MAX, data: 0 }, to);
    (received, sender.join().unwrap())
}

/// Each path with its mode, its time and its contents.
fn tree(root: &Path) -> BTreeMap<PathBuf, (u32, i64, i64, Vec<u8>)> {
    let (mut all, mut waiting) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(path) = waiting.pop() {
        let it = path.symlink_metadata().unwrap();
        waiting.extend(
            it.is_dir().then(|| fs::read_dir(&path).unwrap().map(|child| child.unwrap().path())).into_iter().flatten(),
        );
        let contents = path.read_link().map(|link| bytes(&link)).or_else(|_| fs::read(&path)).unwrap_or_default();
        all.insert(path.strip_prefix(root).unwrap().into(), (it.mode(), it.mtime(), it.mtime_nsec(), contents));
    }
    all
}

/// A sender that says what it likes.
struct Script(VecDeque<Step>);

impl Wire for Script {
    fn send(&mut self, _: Step) -> io::Result<()> {
        Ok(())
    }

    fn next(&mut self) -> io::Result<Step> {
        Ok(self.0.pop_front().ok_or(io::ErrorKind::UnexpectedEof)?)
    }
}

fn script(entries: &[(&str, EntryKind)], link: &Path, data: &'static [u8], digest_of: &[u8]) -> Script {
    let attributes = Attributes { mode: 0o6777, ..Attributes::default() };
    let entry = |(path, kind): &(&str, EntryKind)| {
        Step::Entry(Entry { path: path.as_bytes().into(), kind: (*kind).into(), attributes, link: bytes(link) })
    };
    let files = (0..).zip(entries).filter(|(_, (_, kind))| *kind == EntryKind::File).flat_map(|(index, _)| {
        let end = Step::End(blake3::hash(digest_of).as_bytes().into());
        [Step::Begin(Begin { index, offset: 0, attributes }), Step::Data(data.into()), end]
    });
    Script(entries.iter().map(entry).chain([Step::Listed(())]).chain(files).chain([Step::Sent(())]).collect())
}

#[test]
fn the_old_file_stays_unless_a_whole_new_one_has_come() {
    let dir = tempfile::tempdir().unwrap();
    let (file, one) = (dir.path().join("file"), [("", EntryKind::File)]);
    fs::write(&file, "old").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o666)).unwrap();
    let wrong = receive::receive(&mut script(&one, &file, b"new", b"other"), &target(&file, b"x"));
    assert!(wrong.unwrap_err().to_string().contains("digest"));
    assert_eq!((fs::read(&file).unwrap(), fs::read_dir(&dir).unwrap().count()), (b"old".into(), 1));

    receive::receive(&mut script(&one, &file, b"new", b"new"), &target(&file, b"x")).unwrap();
    assert_eq!((fs::read(&file).unwrap(), file.metadata().unwrap().mode() & 0o7777), (b"new".into(), 0o777));

    let [link, pipe] = ["link", "pipe"].map(|name| dir.path().join(name));
    symlink(&file, &link).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    for (path, why) in
        [(&link, "is a link to"), (&pipe, "no regular file"), (&dir.path().join("none/"), "no such directory")]
    {
        let refused = receive::receive(&mut script(&one, &file, b"x", b"x"), &target(path, b"x"));
        assert!(refused.unwrap_err().to_string().contains(why), "{why}");
    }
    receive::receive(&mut script(&one, &file, b"x", b"x"), &Target { follows_link: true, ..target(&link, b"x") })
        .unwrap();
    assert!(link.is_symlink() && fs::read(&file).unwrap() == b"x");
}

#[test]
fn a_copy_opens_nothing_that_was_there_to_more_users() {
    let dir = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| dir.path().join(name));
    // The source's mode, the target's, and what comes of them.
    let cases = [
        ("key", 0o644, Some(0o600), 0o600),
        ("tool", 0o755, Some(0o640), 0o750),
        ("secret", 0o600, Some(0o644), 0o600),
        (".outrigger-own.part", 0o664, None, 0o664),
        ("private/", 0o755, Some(0o700), 0o700),
        ("shared/", 0o700, Some(0o2775), 0o2775),
        ("new/", 0o550, None, 0o550),
    ];
    for (name, source, old, _) in cases {
        for (root, mode) in [(&from, Some(source)), (&to, old)] {
            let (path, Some(mode)) = (root.join(name), mode) else { continue };
            fs::create_dir_all(root).unwrap();
            if name.ends_with('/') { fs::create_dir(&path) } else { fs::write(&path, bytes(root)) }.unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        }
    }
    // An ACL by which user 1 may not read what the group may.
    let rules = [(1_u16, 6_u16, !0_u32), (2, 0, 1), (4, 4, !0), (16, 4, !0), (32, 0, !0)];
    let rules =
        rules.map(|(tag, rights, id)| [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    let (key, acl) = ("system.posix_acl_access", [vec![2, 0, 0, 0], rules.concat()].concat());
    rustix::fs::setxattr(to.join("tool"), key, &acl, rustix::fs::XattrFlags::empty()).unwrap();

    copy(&from, &target(&to, b""), usize::MAX).0.unwrap();
    for (name, .., expected) in cases {
        assert_eq!(to.join(name).metadata().unwrap().mode() & 0o7777, expected, "{name}");
    }
    let mut kept = [0; 64];
    assert_eq!(rustix::fs::getxattr(to.join("tool"), key, &mut kept[..]).unwrap(), acl.len());
    assert_eq!((&kept[12..20], fs::read(to.join("tool")).unwrap()), (&rules[1][..], bytes(&from)));

    fs::remove_file(from.join("key")).unwrap();
    symlink("nowhere", from.join("key")).unwrap();
    assert!(copy(&from, &target(&to, b""), usize::MAX).0.unwrap_err().to_string().contains("a link in the source"));
}

#[test]
fn a_part_of_another_version_is_not_resumed_and_a_file_of_proc_is_not_empty() {
    let dir = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| dir.path().join(name));
    fs::write(&from, vec![1; 600_000]).unwrap();
    assert!(copy(&from, &target(&to, b"from"), 4).0.is_err() && !to.exists());
    fs::write(&from, vec![2; 600_000]).unwrap();
    assert_eq!(copy(&from, &target(&to, b"from"), usize::MAX).1, 600_000);
    assert_eq!(tree(&to), tree(&from));

    copy("/proc/version".as_ref(), &target(&to, b"version"), usize::MAX).0.unwrap();
    assert_eq!(fs::read(&to).unwrap(), fs::read("/proc/version").unwrap());
}

#[test]
fn a_source_has_a_name_unless_it_stands_for_its_contents() {
    for (source, name) in [("a/b", "b"), ("a/b//", "b"), ("b", "b"), ("a/.", ""), ("..", ""), ("/", ""), ("", "")] {
        assert_eq!(name_of(source.as_bytes()), name.as_bytes(), "{source}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(25), cases: 48, ..ProptestConfig::default() })]

    #[test]
    fn a_tree_that_is_cut_anywhere_appears_whole_and_no_byte_is_sent_twice(
        files in prop::collection::btree_map((0..3_usize, prop::collection::vec(0x80..=0xff_u8, 1..4)), (0..700_000_usize, 0o600..0o777_u32), 1..5),
        cuts in prop::collection::vec(0..24_usize, 0..4),
    ) {
        let dir = tempfile::tempdir().unwrap();
        let [from, to] = ["from", "to"].map(|name| dir.path().join(name));
        fs::create_dir_all(from.join("a/b")).unwrap();
        symlink("../nowhere", from.join("a/link")).unwrap();
        for ((depth, name), (size, mode)) in &files {
            let path = from.join(["", "a", "a/b"][*depth]).join(path_of(name));
            fs::write(&path, name.iter().copied().cycle().take(*size).collect::<Vec<_>>()).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(*mode)).unwrap();
        }
        let (placed, mut sent) = (Target { is_placed: true, ..target(&to, b"from") }, 0);
        for steps in cuts.into_iter().chain([usize::MAX]) {
            let (result, data) = copy(&from, &placed, steps);
            sent += data;
            prop_assert!(to.exists() || result.is_err());
            prop_assert!(!to.exists() || tree(&to) == tree(&from));
        }
        prop_assert_eq!(sent, files.values().map(|(size, _)| size).sum::<usize>());
        prop_assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
    }

    #[test]
    fn whatever_a_sender_lists_nothing_changes_outside_the_target(
        lists in prop::collection::vec(prop::collection::vec((
            prop::sample::select(&["a", "a/kept", "a/new", "a/b", "a/b/kept", "b", "b/kept", "..", "../kept", "../outside/kept", "a/../../kept", "", ".", "/a"][..]),
            prop::sample::select(&[EntryKind::File, EntryKind::Directory, EntryKind::Link][..]),
        ), 0..3), 16),
        links_to_file: bool,
    ) {
        let dir = tempfile::tempdir().unwrap();
        let [outside, to] = ["outside", "to"].map(|name| dir.path().join(name));
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("kept"), "old").unwrap();
        let (before, link) = (tree(&outside), if links_to_file { outside.join("kept") } else { outside.clone() });
        for list in lists {
            let list = [&[("", EntryKind::Directory)], &list[..]].concat();
            let _ = receive::receive(&mut script(&list, &link, b"new", b"new"), &target(&to, b""));
            prop_assert_eq!(tree(&outside), before.clone());
            prop_assert_eq!(fs::read_dir(&dir).unwrap().count(), 1 + usize::from(to.exists()));
        }
    }
}
