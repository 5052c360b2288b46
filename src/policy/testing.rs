//! Runs the `test_` rules of `*_test.rego` files against a policy, as `opa test` does.

use std::path::{Path, PathBuf};

use super::query::{RegoTestResult, run_tests};
use super::source::{PolicySource, SourceFile};
use super::{Policy, Provider};
use crate::base::files::{Files, read_text};
use crate::base::problems::Problems;

/// The Rego tests to run.
pub struct RegoTestSelection {
    /// `.rego` files from outside the policy.
    pub files: Vec<PathBuf>,
    /// Also run the tests in the policy's own directories or bundle.
    pub includes_policy_tests: bool,
}

impl Policy {
    /// Reads the policy's text again, since a loaded policy does not keep it.
    pub fn run_rego_tests(
        &self,
        config_path: &Path,
        selection: &RegoTestSelection,
        problems: &mut Problems,
    ) -> Result<Vec<RegoTestResult>, String> {
        let Some(mut source) = self.read_source(config_path, problems)? else {
            for file in &selection.files {
                problems.warn_in(
                    file,
                    0,
                    "not run, since the policy is in `policy.opa`; use `opa test`",
                );
            }
            return Ok(Vec::new());
        };
        let mut test_modules = std::mem::take(&mut source.test_modules);
        if !selection.includes_policy_tests {
            test_modules.clear();
        }
        for path in &selection.files {
            test_modules.push(SourceFile::new(path.clone(), &read_text(path)?));
        }
        if test_modules.is_empty() {
            return Ok(Vec::new());
        }
        // A file may be reached twice, as when `tests/` lies inside a directory of the policy.
        let resolve =
            |module: &SourceFile| module.path.canonicalize().unwrap_or(module.path.clone());
        let mut loaded_paths: crate::base::Set<_> = source.modules.iter().map(resolve).collect();
        source
            .modules
            .extend(test_modules.into_iter().filter(|module| loaded_paths.insert(resolve(module))));
        Ok(run_tests(&source, problems))
    }

    /// Returns `None` for a remote OPA.
    fn read_source(
        &self,
        config_path: &Path,
        problems: &mut Problems,
    ) -> Result<Option<PolicySource>, String> {
        match &self.provider {
            Provider::Polled(poller) => poller.read_source(),
            Provider::Fixed(_) => {
                let Some(location) = &self.local_source else { return Ok(None) };
                let mut files = Files::beside(config_path);
                let source = problems
                    .within(config_path, |problems| location.read_with_tests(&mut files, problems));
                source
                    .map(Some)
                    .ok_or_else(|| format!("the policy cannot be read again\n{problems}"))
            }
        }
    }
}
