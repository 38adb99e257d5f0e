"""model_size. It reads the files, since the process's growth would count other threads' work.

estimate     what each part of a model takes in a session
folding      the constants that a load computes
flatbuffer   the parts of an .ort file
"""
