//! The builder to which a workload adds jobs and inputs.

use std::collections::BTreeMap;
use std::path::Path;

use indexmap::map::Entry;
use indexmap::{IndexMap, IndexSet};

use super::patterns::{Matches, match_files};
use crate::digest::Encoder;
use crate::{
    Action, CommandFolder, Diagnostic, Digest, Fingerprint, Input, InputId, Job, JobGraph, JobId,
    MissingInput, Name, Params, PlanContext, Preview, Resources, paths,
};

/// A job before it has an id. See [`Job`] for the fields.
#[derive(Debug, Default)]
pub struct JobSpec {
    pub stage: Name,
    /// Raise this whenever the stage's arithmetic changes, so that old results are not reused.
    pub version: u32,
    pub params: Params,
    pub needs: BTreeMap<Name, JobId>,
    pub inputs: BTreeMap<Name, InputId>,
    pub action: Action,
    pub cost: f64,
    pub gpu: bool,
    /// Defaults, which the recipe's `resources` override.
    pub resources: Resources,
}

/// Collects jobs and inputs, each once however many runs ask for it.
///
/// An input is identified by its `name`, so its files are hashed only when it is first added.
pub struct GraphBuilder<'a> {
    context: &'a PlanContext,
    /// The recipe's resources for the run that is being added.
    pub(crate) run_resources: Resources,
    jobs: IndexMap<JobId, Job>,
    /// Each input and its digest, by the key that identifies the input.
    inputs: IndexMap<String, (Input, Digest)>,
    /// The missing files and the downloads so far.
    preview: Preview,
    notes: IndexSet<String>,
}

impl<'a> GraphBuilder<'a> {
    pub(crate) fn new(context: &'a PlanContext) -> Self {
        Self {
            context,
            run_resources: Resources::default(),
            jobs: IndexMap::new(),
            inputs: IndexMap::new(),
            preview: Preview::default(),
            notes: IndexSet::new(),
        }
    }

    /// Returns the graph, and the files that are missing or yet to be downloaded.
    pub(crate) fn finish(self) -> (JobGraph, Preview) {
        let graph = JobGraph {
            jobs: self.jobs.into_values().collect(),
            inputs: self.inputs.into_values().map(|(input, _)| input).collect(),
        };
        (graph, self.preview)
    }

    /// Adds a job and returns its id. If the graph has that job already, the job gets the larger
    /// of the two requests for resources.
    pub fn job(&mut self, mut spec: JobSpec) -> JobId {
        if spec.action == Action::BuiltIn {
            for value in spec.params.values_mut() {
                value.normalize();
            }
        }
        let id = self.job_id(&spec);
        let resources = spec.resources.overridden_by(self.run_resources);
        match self.jobs.entry(id) {
            Entry::Vacant(entry) => {
                entry.insert(Job {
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
            }
            Entry::Occupied(entry) => {
                let job = entry.into_mut();
                let gpus_differ = job.resources.gpus != resources.gpus;
                job.resources = job.resources.max(resources);
                if let (Action::Command(old), Action::Command(new)) =
                    (&mut job.action, &spec.action)
                {
                    old.resumable |= new.resumable;
                    if gpus_differ {
                        self.note("Runs that differ only in `gpus` share one job, which gets the most that any of them asks for.");
                    }
                }
            }
        }
        id
    }

    /// A job's id: the digest of its stage, version, parameters, needs, inputs and command line.
    fn job_id(&self, spec: &JobSpec) -> JobId {
        let mut encoder = Encoder::new("job");
        encoder
            .text(&spec.stage)
            .number(spec.version.into())
            .params(&spec.params)
            .digests(spec.needs.iter().map(|(role, id)| (role, id.0)))
            .digests(
                spec.inputs
                    .iter()
                    .map(|(role, id)| (role, self.inputs[id.0].1)),
            );
        if let Action::Command(command) = &spec.action {
            command.template.encode(&spec.params, &mut encoder);
        }
        JobId(encoder.finish())
    }

    /// Adds a file, pinned by its content.
    pub fn file(&mut self, name: &str, path: &Path) -> Result<InputId, Diagnostic> {
        self.input(name, name, path, |graph| {
            Ok(Fingerprint::File(graph.context.file_digest(path)?))
        })
    }

    /// Adds a folder, pinned by the content of the files that match any of the patterns.
    pub fn folder(
        &mut self,
        name: &str,
        path: &Path,
        patterns: &[String],
    ) -> Result<InputId, Diagnostic> {
        self.input(name, name, path, |graph| {
            let (fingerprint, _) = graph.fingerprint_folder(path, patterns)?;
            Ok(fingerprint)
        })
    }

    /// Adds the working directory of a user's command. A pattern that matches no file is reported
    /// as a missing input.
    pub fn command_folder(&mut self, folder: &CommandFolder) -> Result<InputId, Diagnostic> {
        self.input(&folder.key, &folder.name, &folder.path, |graph| {
            let (fingerprint, unmatched) =
                graph.fingerprint_folder(&folder.path, &folder.patterns)?;
            for pattern in unmatched {
                let path = folder.path.join(pattern);
                let source = "the command's `inputs` name it, and no file matches";
                graph.missing(&path.to_string_lossy(), &path, source)?;
            }
            Ok(fingerprint)
        })
    }

    /// Hashes the files that the patterns match. Also returns the patterns that match no file.
    fn fingerprint_folder<'p>(
        &self,
        path: &Path,
        patterns: &'p [String],
    ) -> Result<(Fingerprint, Vec<&'p str>), Diagnostic> {
        let folder = paths::canonical(path);
        let Matches { files, unmatched } = match_files(&folder, patterns, &self.context.store)?;
        let fingerprint = Fingerprint::Folder {
            files: self.context.file_digests(&folder, &files)?,
            patterns: patterns.to_vec(),
        };
        Ok((fingerprint, unmatched))
    }

    /// Adds a folder that never changes, pinned by the name of its revision.
    pub fn revision(
        &mut self,
        name: &str,
        path: &Path,
        revision: &str,
    ) -> Result<InputId, Diagnostic> {
        self.input(name, name, path, |_| {
            Ok(Fingerprint::Revision(revision.into()))
        })
    }

    /// Adds a placeholder for a file that the user must supply. `source` says where to get it.
    pub fn missing(
        &mut self,
        name: &str,
        path: &Path,
        source: &str,
    ) -> Result<InputId, Diagnostic> {
        self.input(name, name, path, |graph| {
            graph.preview.missing.push(MissingInput {
                path: path.into(),
                source: source.into(),
            });
            Ok(Fingerprint::Absent)
        })
    }

    /// Adds a placeholder for a download that [`crate::Workload::pin_download`] has yet to pin.
    pub fn download(&mut self, name: &str) -> Result<InputId, Diagnostic> {
        self.input(name, name, Path::new(name), |graph| {
            graph.preview.downloads.push(name.into());
            Ok(Fingerprint::Absent)
        })
    }

    /// Adds a note to the results table, unless the table has that note.
    pub fn note(&mut self, note: &str) {
        if !self.notes.contains(note) {
            self.notes.insert(note.into());
        }
    }

    /// Removes and returns the notes so far.
    pub(crate) fn take_notes(&mut self) -> Vec<String> {
        self.notes.drain(..).collect()
    }

    /// Returns the input with this `key`, and calls `fingerprint` to add it if it is new.
    fn input(
        &mut self,
        key: &str,
        name: &str,
        path: &Path,
        fingerprint: impl FnOnce(&mut Self) -> Result<Fingerprint, Diagnostic>,
    ) -> Result<InputId, Diagnostic> {
        if let Some(position) = self.inputs.get_index_of(key) {
            return Ok(InputId(position));
        }
        let input = Input {
            name: name.into(),
            path: paths::absolute(path),
            content: fingerprint(self)?,
        };
        let digest = input.digest();
        let (position, _) = self.inputs.insert_full(key.into(), (input, digest));
        Ok(InputId(position))
    }
}
