//! Keeps a rule on arguments from being dodged with `Amount` for `amount`.

use super::reads::Reads;
use crate::base::Map;
use crate::base::json::Json;
use crate::base::names::{excerpt, fold_case, is_case_variant};
use crate::denial::{Denial, Reason};

/// The names that a policy could look up inside a value that it takes whole.
#[derive(Default)]
pub struct Spelling {
    /// The spellings in use, by their case-folded form.
    names: Map<String, Vec<String>>,
}

impl Spelling {
    /// `keys` are written as keys in the policy. `texts` merely could become keys, so they yield to those.
    pub fn new(
        keys: impl IntoIterator<Item = String>,
        texts: impl IntoIterator<Item = String>,
    ) -> Self {
        // `json.filter` and its kin take paths such as "a/b".
        let steps = |text: String| {
            text.split('/').map(str::to_owned).chain([text.clone()]).collect::<Vec<_>>()
        };
        let mut names = by_fold(texts.into_iter().flat_map(steps));
        names.extend(by_fold(keys));
        Self { names }
    }

    pub fn knows(&self, name: &str) -> bool {
        self.names.contains_key(name)
    }

    pub fn check(&self, reads: &Reads, value: &Json<'_>) -> Result<(), Denial> {
        for (key, member) in value.members() {
            match reads.keys.get(&**key) {
                Some(below) => self.check(below, member)?,
                None => reads
                    .keys
                    .keys()
                    .find(|name| is_case_variant(key, name))
                    .map_or(Ok(()), |name| Err(variant(key, name)))?,
            }
        }
        match reads.whole {
            true => self.check_whole(value),
            false => self.check_twins(value, |key| reads.keys.contains_key(key)),
        }
    }

    fn check_whole(&self, value: &Json<'_>) -> Result<(), Denial> {
        for (key, member) in value.members() {
            let spellings = self.names.get(&*fold_case(key)).map_or(&[][..], Vec::as_slice);
            if let Some(name) =
                spellings.first().filter(|_| !spellings.iter().any(|name| name == key))
            {
                return Err(variant(key, name));
            }
            self.check_whole(member)?;
        }
        self.check_twins(value, |_| true)?;
        value.items().iter().try_for_each(|item| self.check_whole(item))
    }

    /// Where the policy uses two spellings of a name, one object still may not hold both.
    fn check_twins(&self, object: &Json<'_>, is_read: impl Fn(&str) -> bool) -> Result<(), Denial> {
        for (key, _) in object.members().iter().filter(|(key, _)| is_read(key)) {
            let mut others =
                self.names.get(&*fold_case(key)).into_iter().flatten().filter(|name| *name != key);
            others
                .find(|name| object.get(name).is_some())
                .map_or(Ok(()), |name| Err(variant(key, name)))?;
        }
        Ok(())
    }
}

fn by_fold(names: impl IntoIterator<Item = String>) -> Map<String, Vec<String>> {
    let mut folded = Map::<_, Vec<_>>::default();
    for name in names.into_iter().filter(|name| name.len() <= MAX_NAME_BYTES) {
        let spellings = folded.entry(fold_case(&name).into_owned()).or_default();
        if !spellings.contains(&name) {
            spellings.push(name);
        }
    }
    folded
}

fn variant(key: &str, name: &str) -> Denial {
    Reason::ArgumentAmbiguous.because(format!("`{}` for `{name}`", excerpt(key)))
}

const MAX_NAME_BYTES: usize = 256;
