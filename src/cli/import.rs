use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::json;

use super::call::CredentialFlags;
use super::environment_token::Destination;
use super::{JsonFlag, note, say};
use crate::base::files::read_text;
use crate::base::http::parse_url;
use crate::base::names::{check_segment, printable};
use crate::base::problems::Problems;
use crate::base::yaml;
use crate::catalog::{ApiConfig, IgnoredFields};
use crate::dev::client::Client;
use crate::dev::import::{ApiEntry, Comments, Imported, Merge};

#[derive(clap::Args)]
pub struct Import {
    /// An OpenAPI file, or the URL of a running MCP server
    source: String,
    /// The API that its tools belong to
    #[arg(long, value_name = "TENANT:NAME")]
    api: String,
    /// Write here, for `catalog.include`. Your edits to an earlier import are kept.
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Believe a server that calls a tool read-only
    #[arg(long)]
    trust_hints: bool,
    /// Accept this field of an OpenAPI file, which looks like a restriction and is not read
    #[arg(long = "ignore-field", value_name = "NAME")]
    ignored_fields: Vec<String>,
    #[command(flatten)]
    format: JsonFlag,
    #[command(flatten)]
    credentials: CredentialFlags,
}

impl Import {
    pub async fn run(self) -> Result<bool, String> {
        let (tenant, name) =
            self.api.split_once(':').ok_or("`--api` is TENANT:NAME, such as acme:billing")?;
        check_segment(tenant).and(check_segment(name))?;
        let existing_file = self.output.as_deref().filter(|path| path.exists());
        let earlier =
            existing_file.map(|path| EarlierImport::read(path, tenant, name)).transpose()?;
        if self.format.json && earlier.as_ref().is_some_and(|earlier| !earlier.comments.is_empty())
        {
            return Err("the file has comments, which JSON cannot hold; leave out `--json`".into());
        }
        let source = self.read().await?;
        source.skipped.iter().for_each(|cause| note(format_args!("left out: {cause}")));

        let merged = earlier.as_ref().map(|earlier| earlier.merge_source(&source)).transpose()?;
        let (earlier, comments) = earlier.map(|earlier| (earlier.api, earlier.comments)).unzip();
        let contents = merged.as_ref().unwrap_or(&source);
        let entry = ApiEntry { tenant, name, earlier: earlier.as_ref(), contents };
        let text = if self.format.json {
            entry.render_json()
        } else {
            entry.render_yaml(comments.unwrap_or_default())
        };
        let mut problems = Problems::default();
        yaml::parse::<Vec<ApiConfig>>(&text, Path::new("the import"), &mut problems);
        if problems.has_errors() {
            return Err(format!("nothing was written, since it would not load\n{problems}"));
        }
        let Some(path) = &self.output else {
            say(text.trim_end());
            return Ok(true);
        };
        // The base is written last: with a stale one, the new entries only count as the operator's.
        let base = json!({"version": BASE_VERSION, "source": source}).to_string();
        for (path, text) in [(path, &text), (&locate_base_file(path), &base)] {
            replace(path, text)
                .map_err(|error| format!("cannot write `{}`: {error}", path.display()))?;
        }
        note(format_args!(
            "wrote {} to {}; check each effect, and see that `catalog.include` covers the file",
            contents.counts(),
            path.display()
        ));
        Ok(true)
    }

    async fn read(&self) -> Result<Imported, String> {
        if self.source.contains("://") {
            let url = parse_url(&self.source)?;
            let credentials = self.credentials.read(Destination::Endpoint(url.as_str()))?;
            let mut client = Client::new(url, credentials)?;
            let imported = Imported::from_server(&mut client, &self.api, self.trust_hints).await;
            client.close().await;
            return imported;
        }
        let (file, mut problems) = (Path::new(&self.source), Problems::default());
        let imported = Imported::from_openapi(
            &read_text(file)?,
            file,
            IgnoredFields(&self.ignored_fields),
            &mut problems,
        );
        (!problems.has_errors()).ok_or_else(|| format!("the document has errors\n{problems}"))?;
        problems.list().iter().for_each(note);
        Ok(imported)
    }
}

/// A running gate could load half a file, in which a tool has lost its `approval`.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder)?;
    // The gate skips hidden files, and the umask narrows a new file's mode as usual.
    let mut draft = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(folder)?;
    if let Ok(earlier) = fs::metadata(&path) {
        draft.as_file().set_permissions(earlier.permissions())?;
    }
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(&path)?;
    Ok(())
}

/// The output file as the operator has left it.
struct EarlierImport {
    api: ApiConfig,
    comments: Comments,
    /// What the source offered when the file was last written.
    base: Option<Imported>,
}

#[derive(Deserialize)]
struct BaseFile {
    version: u32,
    source: Imported,
}

impl EarlierImport {
    /// Fails unless the file holds the API `tenant:name` alone.
    fn read(path: &Path, tenant: &str, name: &str) -> Result<Self, String> {
        let (text, mut problems) = (read_text(path)?, Problems::default());
        let apis = yaml::parse::<Vec<ApiConfig>>(&text, path, &mut problems).unwrap_or_default();
        if problems.has_errors() {
            return Err(format!(
                "`{}` has errors; correct them, or choose another file\n{problems}",
                path.display()
            ));
        }
        let api = <[_; 1]>::try_from(apis).ok().map(|[api]| api).filter(|api| {
            api.tenant.as_str() == tenant && api.name.as_str() == name && api.openapi.is_none()
        });
        let api = api.ok_or_else(|| {
            format!(
                "`{}` is not an earlier import of `{tenant}:{name}`; choose another file",
                path.display()
            )
        })?;
        Ok(Self {
            api,
            comments: Comments::parse(&text),
            base: read_base_file(&locate_base_file(path))?,
        })
    }

    fn merge_source(&self, source: &Imported) -> Result<Imported, String> {
        let mut merge = Merge::new(&self.api, &self.comments, self.base.as_ref());
        let merged =
            merge.merge_source(source).map_err(|conflict| printable(&conflict.to_string()))?;
        merge.notices.iter().for_each(|notice| note(printable(notice)));
        Ok(merged)
    }
}

fn read_base_file(path: &Path) -> Result<Option<Imported>, String> {
    if !path.exists() {
        return Ok(None);
    }
    match serde_json::from_str(&read_text(path)?) {
        Ok(BaseFile { version: BASE_VERSION, source }) => Ok(Some(source)),
        _ => Err(format!(
            "`{}` is not an import record of version {BASE_VERSION}; restore it, or delete it to keep every value in the file",
            path.display()
        )),
    }
}

/// The name is hidden, so `catalog.include` skips it.
fn locate_base_file(output_file: &Path) -> PathBuf {
    let name = output_file.file_name().unwrap_or_default().to_string_lossy();
    output_file.with_file_name(format!(".{name}.import"))
}

const BASE_VERSION: u32 = 1;
