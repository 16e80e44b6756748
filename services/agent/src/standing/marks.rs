//! How far each job's due times have been dealt with. `marks/JOB` is rewritten where it is, so a full disk takes it.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    path::PathBuf,
};

use outrigger_identity::files;

use super::write_in_place;

/// Files that are kept ready for jobs which arrive while the disk is full.
const SPARES: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    /// The last due time.
    pub due_ms: i64,
    /// The first whose entry the disk has not taken, or zero.
    pub unsaved_from_ms: i64,
    /// The one that the last due time was in.
    pub boot: String,
}

impl Mark {
    fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace();
        let (due_ms, unsaved_from_ms) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        Some(Self { due_ms, unsaved_from_ms, boot: words.next().unwrap_or_default().into() })
    }
}

pub struct Marks {
    dir: PathBuf,
    /// Each with whether it is on the disk.
    all: HashMap<String, (Mark, bool)>,
}

impl Marks {
    pub fn open(dir: PathBuf) -> Self {
        let _ = files::create_private_dir(&dir);
        let read = |file: fs::DirEntry| {
            Some((file.file_name().into_string().ok()?, (Mark::parse(&fs::read_to_string(file.path()).ok()?)?, true)))
        };
        let marks = Self { all: fs::read_dir(&dir).into_iter().flatten().flatten().filter_map(read).collect(), dir };
        marks.make_spares();
        marks
    }

    fn spares(&self) -> impl Iterator<Item = PathBuf> {
        (0..SPARES).map(|number| self.dir.join(format!(".spare-{number}")))
    }

    fn make_spares(&self) {
        let _ =
            self.spares().filter(|spare| !has_room(spare)).try_for_each(|spare| write_in_place(&spare, "\n").map(drop));
    }

    pub fn get(&self, job: &str) -> Option<&Mark> {
        self.all.get(job).map(|(mark, _)| mark)
    }

    pub fn all(&self) -> impl Iterator<Item = (&String, &Mark)> {
        self.all.iter().map(|(job, (mark, _))| (job, mark))
    }

    fn write(&self, job: &str, Mark { due_ms, unsaved_from_ms, boot }: &Mark) -> io::Result<()> {
        let (path, text) = (self.dir.join(job), format!("{due_ms:020} {unsaved_from_ms:020} {boot:<40}\n"));
        let is_new = self.all.get(job).is_none_or(|(_, is_on_disk)| !is_on_disk);
        let file = write_in_place(&path, &text).or_else(|error| {
            let spare = self.spares().find(|spare| !has_room(&path) && has_room(spare)).ok_or(error)?;
            fs::rename(spare, &path).and_then(|()| write_in_place(&path, &text))
        })?;
        file.sync_data()?;
        if is_new { File::open(&self.dir)?.sync_all() } else { Ok(()) }
    }

    /// Says whether it is on the disk.
    pub fn set(&mut self, job: &str, mark: Mark) -> bool {
        let is_on_disk = self.all.get(job).is_some_and(|(old, is_on_disk)| *is_on_disk && *old == mark)
            || self.write(job, &mark).is_ok();
        self.all.insert(job.into(), (mark, is_on_disk));
        is_on_disk
    }

    pub fn retain(&mut self, is_needed: impl Fn(&str) -> bool) {
        self.all.extract_if(|job, _| !is_needed(job)).for_each(|(job, _)| _ = fs::remove_file(self.dir.join(job)));
        self.make_spares();
    }
}

/// A file that is not empty has a block of the disk's.
fn has_room(path: &std::path::Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.len() > 0)
}
