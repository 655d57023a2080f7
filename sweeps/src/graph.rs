//! The jobs and inputs of a plan, as a workload adds them.

use std::collections::BTreeMap;
use std::path::Path;

use indexmap::{IndexMap, IndexSet};

use crate::digest::Encoder;
use crate::patterns::{Matches, matching};
use crate::value::normalize;
use crate::{
    Action, Diagnostic, Digest, Fingerprint, Input, InputId, Job, JobId, MissingInput, Name,
    Params, PlanContext, Resources, paths,
};

/// A job before it has a name. The fields are those of [`Job`].
#[derive(Debug, Default)]
pub struct JobSpec {
    pub stage: Name,
    /// Raised whenever the stage's arithmetic changes, so that old results are not reused.
    pub version: u32,
    pub params: Params,
    pub needs: BTreeMap<Name, JobId>,
    pub inputs: BTreeMap<Name, InputId>,
    pub action: Action,
    pub cost: f64,
    pub gpu: bool,
    /// What it gets unless the recipe says.
    pub resources: Resources,
}

/// Collects jobs and inputs, each once however many runs ask for it.
pub struct GraphBuilder<'a> {
    pub(crate) host: &'a PlanContext,
    /// Those of the run being added.
    pub(crate) resources: Resources,
    pub(crate) jobs: IndexMap<JobId, Job>,
    pub(crate) inputs: IndexMap<String, (Input, Digest)>,
    pub(crate) missing: Vec<MissingInput>,
    pub(crate) downloads: IndexSet<String>,
    pub(crate) notes: IndexSet<String>,
}

impl<'a> GraphBuilder<'a> {
    pub(crate) fn new(host: &'a PlanContext) -> Self {
        Self {
            host,
            resources: Resources::default(),
            jobs: IndexMap::new(),
            inputs: IndexMap::new(),
            missing: Vec::new(),
            downloads: IndexSet::new(),
            notes: IndexSet::new(),
        }
    }

    /// Adds a job, unless one that computes the same is there already.
    pub fn job(&mut self, mut spec: JobSpec) -> JobId {
        if spec.action == Action::BuiltIn {
            normalize(&mut spec.params);
        }
        let id = self.name(&spec);
        let resources = spec.resources.overridden_by(self.resources);
        let job = self.jobs.entry(id).or_insert_with(|| Job {
            id,
            stage: spec.stage,
            version: spec.version,
            params: spec.params,
            needs: spec.needs,
            inputs: spec.inputs,
            action: spec.action,
            resources,
            cost: spec.cost,
            gpu: spec.gpu,
        });
        let gpus_differ = !job.is_built_in() && job.resources.gpus != resources.gpus;
        job.resources = job.resources.max(resources);
        if gpus_differ {
            self.note("Runs that differ only in `gpus` share one job, which gets the most that any of them asks for.");
        }
        id
    }

    fn name(&self, spec: &JobSpec) -> JobId {
        let mut encoder = Encoder::new("job");
        encoder
            .text(&spec.stage)
            .number(spec.version.into())
            .params(&spec.params)
            .digests(spec.needs.iter().map(|(role, id)| (role, id.0)))
            .digests((spec.inputs.iter()).map(|(role, id)| (role, self.inputs[id.0].1)));
        if let Action::Command(command) = &spec.action {
            for argument in command.template.expand(&spec.params) {
                encoder.text(&argument);
            }
        }
        JobId(encoder.finish())
    }

    /// Pins a file by its content. Like the other inputs, it is read once for each `name`.
    pub fn file(&mut self, name: &str, path: &Path) -> Result<InputId, Diagnostic> {
        self.input(name, path, |graph| {
            Ok(Fingerprint::File(graph.host.digest(path)?))
        })
    }

    /// Pins the files of a folder that match any of the patterns.
    pub fn folder(
        &mut self,
        name: &str,
        path: &Path,
        patterns: &[String],
    ) -> Result<InputId, Diagnostic> {
        self.input(name, path, |graph| Ok(graph.pin_folder(path, patterns)?.0))
    }

    /// Pins a program's files, of which each pattern must name some. Two programs in one folder
    /// may depend on different files, so it is `key` that tells whether they are known.
    pub(crate) fn program(
        &mut self,
        key: Digest,
        name: &str,
        path: &Path,
        patterns: &[String],
    ) -> Result<InputId, Diagnostic> {
        self.input_as(key.to_string(), name, path, |graph| {
            let (content, unmatched) = graph.pin_folder(path, patterns)?;
            for pattern in unmatched {
                let path = path.join(pattern);
                let source = "the command's `inputs` name it, and no file matches";
                graph.missing(&path.to_string_lossy(), &path, source)?;
            }
            Ok(content)
        })
    }

    /// It comes with the patterns that name no file.
    fn pin_folder<'p>(
        &self,
        path: &Path,
        patterns: &'p [String],
    ) -> Result<(Fingerprint, Vec<&'p str>), Diagnostic> {
        let folder = paths::real(path);
        let Matches { files, unmatched } = matching(&folder, patterns, &self.host.store)?;
        let content = Fingerprint::Folder {
            files: self.host.digests_below(&folder, &files)?,
            patterns: patterns.to_vec(),
        };
        Ok((content, unmatched))
    }

    /// Pins a folder that never changes by the name of its revision.
    pub fn revision(
        &mut self,
        name: &str,
        path: &Path,
        revision: &str,
    ) -> Result<InputId, Diagnostic> {
        self.input(name, path, |_| Ok(Fingerprint::Revision(revision.into())))
    }

    /// Stands in for a file that the user must supply from `source`.
    pub fn missing(
        &mut self,
        name: &str,
        path: &Path,
        source: &str,
    ) -> Result<InputId, Diagnostic> {
        self.input(name, path, |graph| {
            graph.missing.push(MissingInput {
                path: path.into(),
                source: source.into(),
            });
            Ok(Fingerprint::Absent)
        })
    }

    /// Stands in for something that [`crate::Workload::pin_download`] has yet to pin.
    pub fn download(&mut self, name: &str) -> Result<InputId, Diagnostic> {
        self.input(name, Path::new(name), |graph| {
            graph.downloads.insert(name.into());
            Ok(Fingerprint::Absent)
        })
    }

    /// Adds a note to the table, once.
    pub fn note(&mut self, note: &str) {
        if !self.notes.contains(note) {
            self.notes.insert(note.into());
        }
    }

    fn input(
        &mut self,
        name: &str,
        path: &Path,
        pin: impl FnOnce(&mut Self) -> Result<Fingerprint, Diagnostic>,
    ) -> Result<InputId, Diagnostic> {
        self.input_as(name.into(), name, path, pin)
    }

    fn input_as(
        &mut self,
        key: String,
        name: &str,
        path: &Path,
        pin: impl FnOnce(&mut Self) -> Result<Fingerprint, Diagnostic>,
    ) -> Result<InputId, Diagnostic> {
        if let Some(index) = self.inputs.get_index_of(&key) {
            return Ok(InputId(index));
        }
        let input = Input {
            name: name.into(),
            path: paths::absolute(path),
            content: pin(self)?,
        };
        let digest = input.digest();
        Ok(InputId(self.inputs.insert_full(key, (input, digest)).0))
    }
}
