"""A mel to a WAV with only torch.jit.load: python vocode_torchscript.py BUNDLE MEL.npy OUT.wav [SPEAKER]"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import pad

bundle, mel_file, wav_file, *speaker = sys.argv[1:]
manifest = json.loads(Path(bundle, "manifest.json").read_text())
config = manifest["config"]
graphs = next(a["graphs"] for a in manifest["artifacts"] if (a["format"], a["precision"]) == ("torchscript", "fp32"))
upsample, generate = (torch.jit.load(Path(bundle, graphs[name]["file"])) for name in ("condition", "generate"))

mel = pad(torch.from_numpy(np.load(mel_file)).T[None].float(), [config["cin_pad"]] * 2, mode="replicate")
(condition,) = upsample(mel, torch.ones_like(mel[:, 0]), *(torch.tensor([int(number)]) for number in speaker))

samples, signature = len(condition), graphs["generate"]["signature"]
condition = pad(condition, (0, 0, 0, 0, 0, -samples % signature["stride"]))
torch.manual_seed(0)
uniform = torch.rand(len(condition), 1)
variate = (
    torch.randn_like(uniform) if config["output_distribution"] == "Normal" else torch.rand_like(uniform).logit(1e-5)
)
state = torch.zeros(1, signature["inputs"][-1]["shape"][1])
audio = generate(condition, torch.stack([uniform, variate], dim=2), state)[0]

with wave.open(wav_file, "wb") as wav:
    wav.setparams((1, 2, config["sample_rate"], 0, "NONE", ""))
    wav.writeframes((audio[:samples] * 32767).round().short().numpy().tobytes())
