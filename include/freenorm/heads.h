// A norm for each head, and RoPE.
#pragma once
